"""A row's thinking, from the open marker until it is closed, by the model or by force."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hf_copt.core.config import is_on
from hf_copt.core.events import ConfirmEvent
from hf_copt.core.formats.markers import Markers
from hf_copt.core.formats.quoting import real_marker
from hf_copt.core.formats.turns import EarlyExit
from hf_copt.core.formats.vocabulary import PARTIAL_CHARACTER
from hf_copt.core.rows.chunks import Chunks
from hf_copt.core.rows.draft import DraftPhase
from hf_copt.core.rows.questions import Paragraphs, Question, confirm_threshold, exit_threshold
from hf_copt.core.rows.rules import ANSWER_SHARE
from hf_copt.core.rows.state import RowState
from hf_copt.core.short_result import Claims
from hf_copt.core.trace import FinishReason, ThinkingEnd

MAX_HELD_TOKENS = 32
MAX_CONTENT_TYPE_TOKENS = 24
CAPS = ("max_thinking_tokens", "budget", "loop")


class ThinkingPhase:
    """Takes tokens until it has an `end`. The row is then in its answer.

    A token is returned only once a forced close could not take it back: not while it leaves a character unfinished,
    or may be the start of a tool call.

    Attributes:
        ids: The chosen tokens, without a close marker.
        reserve: How much of the budget is kept for the closing sequence and the answer.
        exit, confirm: What it is asked for those options, if anything.
        math_ending: Why the row ends, in math mode, once its forced tokens have been fed.
    """

    def __init__(
        self,
        state: RowState,
        markers: Markers,
        chunks: Chunks,
        words: EarlyExit | None,
        opens: bool = False,
        draft: DraftPhase | None = None,
    ) -> None:
        """Unless it `opens` thinking, the prompt or the model has. It may follow a rejected `draft`."""
        self._state, self._markers, self._chunks, self._config = state, markers, chunks, state.rules.config
        self._vocabulary, self._words = state.rules.vocabulary, words
        self._draft, expected_answer = draft, draft.expected_answer if draft else None
        expected = state.budget if expected_answer is None else expected_answer
        self.reserve = len(markers.closing) + state.rules.answer_reserve(expected, state.budget)
        if expected_answer is None and self.reserve >= state.budget - state.spent:
            self.reserve = 0  # no answer would fit, so the thought goes on as it would in stock `generate`
        self._reach = -1  # how much of the budget had gone when the length was last checked
        self._wrap_up = [*words.pause, *words.wrap_up] if words and words.wrap_up else []
        if len(self._wrap_up) > state.budget // ANSWER_SHARE or self._config.task_type == "math":
            self._wrap_up = []  # it would take the thought's place
        self._paragraphs = Paragraphs(state.rules.paragraph_end, self._vocabulary)
        self.exit: Question | None = None
        # Where a tool call has a channel of its own, a forced close would rule the call out.
        if words and (option := self._config.early_exit) is not None and is_on(option) and not markers.tool_skip:
            self.exit = Question(words.check, exit_threshold(option))
        self.confirm: Question | None = None
        confirm = self._config.confirm
        self._claim = confirm.by_row[state.index] if isinstance(confirm, Claims) else draft.claim if draft else None
        if (claim := self._claim) and confirm is not None:
            asked = replace(claim.side_pass, tokens=(*markers.close, *markers.after_close, *claim.side_pass.tokens))
            # A hedge gets as far as the draft's steps without knowing the result, and must miss no question.
            self.confirm = Question(asked, confirm_threshold(confirm), first=claim.steps + 1)
        self._text: str | None = None
        self._held: list[int] = []  # where in the raw stream the last of `ids` are, which are not returned yet
        self.ids: list[int] = []
        self.end: ThinkingEnd | None = None
        self.math = self._config.task_type == "math"
        self.math_ending: FinishReason | None = None
        self._openers = markers.format.tool_call_openers if self._config.ensure_answer and not self.math else ()
        self._opener_starts = tuple(opener[:length] for opener in self._openers for length in range(1, len(opener)))
        state.enter("thinking")
        state.start_answer()
        state.calling_tool = False
        if opens:
            state.force(markers.open)
            self._insert(markers.thinking_lead)
        self._first_source = len(state.raw) + len(state.forced)

    @property
    def text(self) -> str:
        return (self._vocabulary.decode(self.ids) if self._text is None else self._text).strip()

    def intercept(self, token: int) -> int:
        """Close thinking first if `token` must not appear inside it. Returns the token to go on with."""
        state, markers = self._state, self._markers
        if self.math:
            if markers.close == [token] and state.rules.end_ids and self._closer(token):
                self._release()
                self._insert(markers.close)
                self._leave("model")
                return state.rules.end_ids[0]
        elif self._config.ensure_answer:
            if opener := real_marker(self._openers, markers, self._vocabulary, self.ids, token, thinks=True):
                whole = token == self._vocabulary.added.get(opener)
                self._start_tool_call([token] if whole else self._take_back(opener, token))
            elif token in state.end_ids - markers.tool_ends:
                self._force_close("end_token")
        return token

    def take(self, token: int) -> None:
        state = self._state
        if token in state.end_ids:
            source = state.append(token, marker=True)
            if token in self._markers.tool_ends:
                self._release()
            else:
                self.close("end_token")
            state.transcript.add_end(token, source)
            state.finish("eos")
            return
        closer = self._closer(token)
        self._held.append(state.append(token, marker=closer is not None))
        self.ids.append(token)
        state.spent += 1
        self._chunks.count()
        if closer is not None or not self._may_be_taken_back():
            self._release()
        if closer is not None:
            self._closed_by_model(closer)
        elif state.in_loop(self.ids):
            self._force_close("loop")

    def check_length(self) -> None:
        """Close the thought at a cap, or ask for a side pass if one is due."""
        cap, state = self._config.max_thinking_tokens, self._state
        budgeted = self._config.ensure_answer and not self.math
        room, self._reach = state.budget - state.spent - self.reserve, state.spent
        if cap is not None and len(self.ids) >= cap:
            self._force_close("max_thinking_tokens")
        elif budgeted and room <= (len(self._wrap_up) if self._config.wrap_up else 0):
            self._force_close("budget")
        elif not self.came_near(self.reserve):
            self._ask_if_due()

    def came_near(self, reserve: int) -> bool:
        """Whether the thought has grown so long that this reserve would have closed it, or held back its questions."""
        budgeted = self._config.ensure_answer and not self.math
        return budgeted and self._state.budget - self._reach - reserve <= len(self._wrap_up)

    def resolve(self, sides: Mapping[str, Sequence[float]]) -> None:
        """Take the replies to its side passes."""
        state, length = self._state, len(self.ids)
        if self.confirm and self._claim and "confirm" in sides:
            confirmed = self.confirm.is_met(length, sides["confirm"])
            state.emit(ConfirmEvent(state.index, self._claim.result, self.confirm.replies[-1][1], confirmed))
            if confirmed:
                self.close("confirmed")
                state.finish(self._draft.return_confirmed() if self._draft else "cancelled")
                return
        if self.exit and "exit" in sides and self.exit.is_met(length, sides["exit"]):
            self._force_close("confident")

    def cut_off(self) -> None:
        """The budget ends inside thinking. Math mode in the `plain` format has still to return that thinking."""
        self._release()
        if self.math and self._markers.format.phrases:
            self._leave("budget")

    def close(self, why: ThinkingEnd) -> list[int]:
        """Complete the closing sequence in the transcript, and return the tokens that this took."""
        while self._held and self._held_text().endswith(PARTIAL_CHARACTER):
            del self._held[-1], self.ids[-1]
        self._release()
        markers, close = self._markers, self._markers.close
        written = next((n for n in range(len(close) - 1, 0, -1) if self.ids[-n:] == close[:n]), 0)
        typed = self._open_header()
        del self.ids[len(self.ids) - (typed or written) :]
        written = len(close) - 1 if typed else written
        lead = [] if written else self._last_words(why) + markers.before_close
        rest = lead + close[written:] + ([] if self.math else markers.after_close)
        self._insert(rest)
        self._leave(why)
        return rest

    def _closer(self, token: int) -> str | None:
        """The text with which the model leaves thinking, if `token` completes any."""
        markers, vocabulary = self._markers, self._vocabulary
        closers = (markers.format.close_marker, *markers.format.tool_call_closers)
        if not self._config.ensure_answer:
            return vocabulary.completed(closers, self.ids, token)
        if token == markers.close[-1] and (length := self._open_header()):
            return vocabulary.decode([*self.ids[-length:], token])
        return real_marker(closers, markers, vocabulary, self.ids, token, thinks=True)

    def _open_header(self) -> int:
        """How many of the last tokens are the answer's header short of its end, with a content type such as `json`."""
        if not (self._markers.header_tags and self._config.ensure_answer):
            return 0
        head = self._markers.close[:-1]
        lengths = range(len(head), min(len(self.ids), len(head) + MAX_CONTENT_TYPE_TOKENS) + 1)
        return next((length for length in lengths if self.ids[-length:][: len(head)] == head), 0)

    def _ask_if_due(self) -> None:
        state = self._state
        room = state.budget - state.spent - len(self._markers.closing)
        draft_fits = self._claim is not None and self._claim.tokens < room
        questions = {"confirm": self.confirm if draft_fits else None, "exit": self.exit}
        due = {name: each.side_pass for name, each in questions.items() if each and each.is_due(len(self.ids))}
        if due and self._paragraphs.ended_outside_code(self.ids):
            for name, side_pass in due.items():
                state.ask(name, side_pass)

    def _last_words(self, why: ThinkingEnd) -> list[int]:
        """The wrap-up as a paragraph of its own, if this ending takes one."""
        if not (self._words and self.ids and (why == "confident" or (self._config.wrap_up and why in CAPS))):
            return []
        paused = self._paragraphs.ended(self.ids)
        return self._wrap_up[len(self._words.pause) if paused else 0 :]

    def _held_ids(self) -> list[int]:
        return self.ids[len(self.ids) - len(self._held) :]

    def _held_text(self) -> str:
        return (
            self._vocabulary.piece(self.ids[-1]) if len(self._held) == 1 else self._vocabulary.decode(self._held_ids())
        )

    def _may_be_taken_back(self) -> bool:
        unfinished = self._held_text().endswith((PARTIAL_CHARACTER, *self._opener_starts))
        return unfinished and len(self._held) < MAX_HELD_TOKENS

    def _release(self) -> None:
        if not self._markers.format.phrases:
            for token, source in zip(self._held_ids(), self._held, strict=True):
                self._state.transcript.add([token], source)
        self._held = []

    def _take_back(self, opener: str, token: int) -> list[int]:
        """Remove the start of the `opener` that `token` completes, and return the tokens that begin the call."""
        before, found, spill = self._vocabulary.decode([*self._held_ids(), token]).rpartition(opener)
        del self.ids[len(self.ids) - len(self._held) :]
        self._state.spent -= len(self._held)
        self._held = []
        kept = self._vocabulary.encode(before) or []
        self.ids += kept
        self._insert(kept)
        return self._vocabulary.encode(opener + spill if found else opener) or [token]

    def _start_tool_call(self, opener: list[int]) -> None:
        state = self._state
        self._force_close("tool_call")
        if not state.rules.constrained:  # or else the constraint decides how the answer starts
            state.force(opener)
            state.calling_tool = True
            for token in opener:
                state.add_answer(token, None)

    def _closed_by_model(self, closer: str) -> None:
        state, markers, vocabulary = self._state, self._markers, self._vocabulary
        # The token that completes a marker may hold the start of the answer too.
        self._text, _, spill = vocabulary.decode(self.ids).rpartition(closer)
        del self.ids[max(0, len(self.ids) - len(vocabulary.encode(closer) or ())) :]
        state.calling_tool = closer in markers.format.tool_call_closers
        self._leave("tool_call" if state.calling_tool else "model")
        if state.calling_tool:
            return
        if self.math:
            self._force_end("eos")
        elif state.rules.constrained:
            state.force(markers.after_close)
            self._insert(markers.after_close)
        elif spill.strip() and markers.format.phrases:
            for token in vocabulary.encode(spill) or ():
                state.add_answer(token, None)

    def _force_close(self, why: ThinkingEnd) -> None:
        self._state.force(self.close(why))
        if self.math:
            self._force_end("eos" if why == "confident" else "repeated_block" if why == "loop" else "token_limit")

    def _force_end(self, reason: FinishReason) -> None:
        if self._state.rules.end_ids:
            self._state.force(self._state.rules.end_ids[:1])
            self.math_ending = reason
        else:
            self._state.finish(reason)

    def _leave(self, why: ThinkingEnd) -> None:
        self.end = why
        self._state.enter("answer")
        if self.math and self._markers.format.phrases:
            for index, token in enumerate(self.ids, self._first_source):
                self._state.transcript.add_answer(token, index)

    def _insert(self, tokens: Sequence[int]) -> None:
        """Return tokens that the model did not choose."""
        self._state.spent += len(tokens)
        if not self._markers.format.phrases:
            self._state.transcript.add(tokens)
