"""The state that a row's phases share: its raw stream, its transcript, and the text of the current phase."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from hf_copt.core.events import Event, Phase, TokenEvent
from hf_copt.core.formats.markers import Markers
from hf_copt.core.rows.rules import Rules
from hf_copt.core.rows.transcript import Transcript
from hf_copt.core.trace import COMPLETED, FinishReason


@dataclass(frozen=True)
class Replay:
    """Feed the soft embeddings of `raw[start : start + count]`, and score `raw[start + 1 : start + 1 + count]`.

    A `count` of 0 is a draft of one token. Nothing is fed, and only its log-probability is read.
    """

    start: int
    count: int


class Progress:
    """How far one row has got.

    Attributes:
        raw: The raw stream after the prompt. Its last token has not been fed yet.
        forced: Tokens that come next whatever the model would choose.
        text: The chosen tokens of the current phase. `text_start` is where their leading whitespace ends, once it has.
        anchor: The index in `raw` at which the next replay will start, if one is being collected.
        due: The replay that must be scored before the next token is fed.
        visible: Whether the model sees its rejected draft now.
        spent: How much of `budget` has gone since the rejection: returned tokens, and thinking that is not returned.
        positions_left: How long `raw` may get before the model runs out of positions.
    """

    def __init__(self, index: int, rules: Rules, markers: Markers | None, positions_left: int) -> None:
        self.index, self.rules, self.positions_left = index, rules, positions_left
        self.phase: Phase = "draft" if markers else "answer"
        self.raw: list[int] = []
        self.forced: deque[int] = deque()
        self.text: list[int] = []
        self.text_start: int | None = None
        self.anchor: int | None = None
        self.due: Replay | None = None
        self.visible = self.calling_tool = self.out_of_positions = False
        self.budget, self.spent = rules.max_new_tokens, 0
        self.finish_reason: FinishReason | None = None
        self.end_ids = {*rules.end_ids, *(markers.tool_ends if markers else ())}
        self.transcript = Transcript(rules.vocabulary, rules.max_new_tokens, bool(markers and markers.format.phrases))
        self._after_marker = markers is not None
        if markers is None:
            self.transcript.answer_start = self.text_start = 0

    @property
    def done(self) -> bool:
        return self.finish_reason is not None

    def enter(self, phase: Phase) -> None:
        self.phase, self.text, self.text_start = phase, [], None

    def append(self, token: int, marker: bool) -> None:
        self.raw.append(token)
        if self.rules.on_event:
            self.rules.on_event(TokenEvent(self.index, self.phase, token, marker, self.visible))

    def add_text(self, token: int) -> None:
        if self.text_start is None and self.rules.vocabulary.piece(token).strip():
            self.text_start = len(self.text)
        self.text.append(token)

    def add_answer(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self.add_text(token)
            self.transcript.add_answer(token)
        self.spent += len(tokens)

    def at_stop_string(self) -> bool:
        """Whether the last token of `text` completes a stop string. The whitespace after a marker does not match."""
        stops = self.rules.stop_strings
        if not stops or self.text_start is None:
            return False
        reach = max(len(stop.encode()) for stop in stops) + 2
        before = self.text[max(self.text_start, len(self.text) - 1 - reach) : -1]
        return self.rules.vocabulary.completed(stops, before, self.text[-1], self._after_marker) is not None

    def in_loop(self) -> bool:
        return self.rules.loops is not None and self.rules.loops(self.text)

    def finish(self, reason: FinishReason) -> None:
        cut = self.transcript.overflowed and reason in COMPLETED
        self.finish_reason, self.due = "token_limit" if cut else reason, None

    def emit(self, event: Event) -> None:
        if self.rules.on_event:
            self.rules.on_event(event)
