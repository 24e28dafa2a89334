"""Show one row of CopT as it is generated."""

from collections.abc import Collection
from typing import TextIO

from transformers import PreTrainedTokenizerBase

from hf_copt.common.terminal import printable, takes_colour
from hf_copt.common.text_stream import TextStream
from hf_copt.core.events import Event, TokenEvent, TraceEvent, VerdictEvent
from hf_copt.core.trace import CoptTrace

BOLD, DIM, GREEN, YELLOW, CYAN = "1", "2", "32", "33", "36"
SEEN_OPEN, SEEN_CLOSE = "[[", "]]"
REASONS = {
    "too_short": "one token has no score",
    "cap": "it reached --draft-max-new-tokens",
    "gave_up": "its running score passed --give-up",
    "blank": "it is blank",
    "loop": "it repeats itself",
    "budget": "--max-new-tokens leaves no room to think",
    "interrupted": "it was interrupted",
}


class LiveView:
    """An `on_event=` callback that writes the draft, the verdict, the thinking, the answer and the cost.

    Args:
        close_markers: Texts that may end thinking. Only a marker's last token is flagged as one, so text that could
            be the start of a marker is held back.
        shows_draft: Whether thinking may see a rejected draft.
    """

    def __init__(
        self, stream: TextIO, tokenizer: PreTrainedTokenizerBase, close_markers: Collection[str], shows_draft: bool
    ) -> None:
        self._stream, self._tokenizer, self._shows_draft = stream, tokenizer, shows_draft
        self._colour = takes_colour(stream)
        markers = [marker.strip() for marker in close_markers]
        self._marker_starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self._text = TextStream(tokenizer, skip_special_tokens=False)
        self._phase: str | None = None
        self._held: list[tuple[str, bool]] = []
        self._started = self._seen = self._answered = False

    def __call__(self, event: Event) -> None:
        if isinstance(event, TokenEvent):
            self._token(event)
        elif isinstance(event, VerdictEvent):
            self._verdict(event)
        elif isinstance(event, TraceEvent):
            self._finish(event.trace)

    def _token(self, event: TokenEvent) -> None:
        if event.marker:
            return
        if event.phase != self._phase:
            self._begin(event.phase)
        self._held.append((self._text.add([event.token_id]), event.visible and event.phase == "thinking"))
        # Whitespace waits too, so that a section is stripped as the trace's text is.
        while self._held:
            waiting = "".join(text for text, _ in self._held).lstrip()
            if not waiting or (event.phase == "thinking" and waiting in self._marker_starts):
                break
            self._show(*self._held.pop(0))

    def _show(self, text: str, seen: bool) -> None:
        if not (text := text if self._started else text.lstrip()):
            return
        if seen != self._seen and not self._colour:
            self._write(SEEN_OPEN if seen else SEEN_CLOSE)
        self._started, self._seen = True, seen
        self._write(text, (CYAN if seen else DIM) if self._phase == "thinking" else None)

    def _begin(self, phase: str) -> None:
        self._end()
        self._phase, self._text = phase, TextStream(self._tokenizer, skip_special_tokens=False)
        self._answered |= phase == "answer"
        self._write(phase.capitalize(), BOLD)
        if phase == "thinking" and self._shows_draft:
            mark = "cyan" if self._colour else f"{SEEN_OPEN}bracketed{SEEN_CLOSE}"
            self._write(f" ({mark} where the model could see its draft)", DIM)
        self._write("\n")

    def _end(self) -> None:
        if self._phase is not None:
            self._write(f"{SEEN_CLOSE if self._seen and not self._colour else ''}\n\n")
        self._phase, self._held, self._started, self._seen = None, [], False, False

    def _verdict(self, event: VerdictEvent) -> None:
        self._end()
        score = "none" if event.score is None else f"{event.score:.4g}"
        threshold = "" if event.tau_a is None else f" (tau_a = {event.tau_a:g})"
        reason = REASONS.get(event.verdict) or f"the score is {'at most' if event.accepted else 'above'} tau_a"
        self._write("Score", BOLD)
        self._write(f"    {'kappa_a' if event.gate == 'kappa' else event.gate} = {score}{threshold}\n")
        self._write("Verdict", BOLD)
        otherwise = "  kept" if event.verdict == "budget" else "  rejected"
        self._write(*(("  accepted", GREEN) if event.accepted else (otherwise, YELLOW)))
        self._write(f": {reason}\n\n")

    def _finish(self, trace: CoptTrace) -> None:
        if not self._answered:
            self._begin("answer")
            self._write(trace.answer)
        self._end()
        parts = {"draft": trace.draft_tokens, "thinking": trace.thinking_tokens, "answer": trace.answer_tokens}
        if trace.verdict == "no_draft":
            del parts["draft"]
        if trace.stood:
            parts = {"draft": trace.draft_tokens}
        elif trace.thinking_end == "interrupted" or trace.confirmed:
            del parts["answer"]  # any that there is, is the draft
        parts["markers"] = trace.total_tokens - sum(parts.values())
        self._write("Tokens", BOLD)
        self._write(f"   {trace.total_tokens} ({', '.join(f'{name} {count}' for name, count in parts.items())})\n")
        if trace.hedged_tokens:
            self._write("Steps", BOLD)
            self._write(f"    {trace.steps}, since thinking began beside the draft\n")
        if trace.confirmed:
            self._write(f"The thought confirmed the draft's result, {trace.result}, so the draft is the answer.\n", DIM)
        if trace.thinking_end == "confident":
            self._write("Thinking was closed early, once the model had its answer.\n", DIM)
        if trace.verdict == "no_draft" and trace.thinking_end is None and not trace.thinking:
            self._write("The template has closed thinking, so CopT did not run. See --template-arg.\n", YELLOW)
        if not trace.completed:
            remedy = " Raise --max-new-tokens." if trace.finish_reason == "token_limit" else ""
            self._write(f"The answer was cut short ({trace.finish_reason}).{remedy}\n", YELLOW)

    def _write(self, text: str, style: str | None = None) -> None:
        # Each piece resets its own style, so that Ctrl-C leaves the terminal as it was.
        text = printable(text)
        self._stream.write(f"\x1b[{style}m{text}\x1b[0m" if style and self._colour else text)
        self._stream.flush()
