"""What a row's phases share: its raw stream, its transcript, and what it asks of the back end."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hf_copt.core.events import Event, Phase, TokenEvent
from hf_copt.core.formats.detection import PromptState
from hf_copt.core.formats.markers import Markers
from hf_copt.core.formats.side_passes import SidePass, YesOrNo
from hf_copt.core.formats.turns import EarlyExit
from hf_copt.core.rows.rules import Rules
from hf_copt.core.rows.transcript import Transcript
from hf_copt.core.trace import COMPLETED, FinishReason


@dataclass(frozen=True)
class Prompt:
    """A row's prompt, how far it has got into the model's turn, and the questions that the row will ask.

    Without `drafts`, a turn that is yet to start goes straight to thinking.
    """

    ids: Sequence[int] = ()
    text: str = ""
    state: PromptState = "fresh"
    self_check: YesOrNo | None = None
    early_exit: EarlyExit | None = None
    drafts: bool = True


@dataclass(frozen=True)
class ScoreRequest:
    """Measure the span `raw[start : start + length]`, for a `SpanScores`. It is empty if only side passes are due.

    Attributes:
        replayed: Feed the soft embeddings of its first so many tokens, and score the token after each.
        side_passes: By name. Each is fed after `raw[:-1]`, and sees none of the others.
        running: Whether only log-probabilities are wanted, for a draft's running score.
    """

    start: int
    length: int
    replayed: int = 0
    side_passes: Mapping[str, SidePass] = field(default_factory=dict)
    running: bool = False


class PhaseText:
    """The chosen tokens of a draft or an answer.

    Attributes:
        start: Where their leading whitespace ends, once it has.
    """

    def __init__(self, rules: Rules, after_marker: bool = True) -> None:
        self.ids: list[int] = []
        self.start = None if after_marker else 0
        self._rules, self._after_marker = rules, after_marker

    def add(self, token: int) -> None:
        if self.start is None and self._rules.vocabulary.piece(token).strip():
            self.start = len(self.ids)
        self.ids.append(token)

    def at_stop_string(self) -> bool:
        """Whether the last token completes a stop string. The whitespace after a marker does not match."""
        stops = self._rules.stop_strings
        if not stops or self.start is None:
            return False
        reach = max(len(stop.encode()) for stop in stops) + 2
        before = self.ids[max(self.start, len(self.ids) - 1 - reach) : -1]
        return self._rules.vocabulary.completed(stops, before, self.ids[-1], self._after_marker) is not None


class RowState:
    """How far one row has got. It refers to no phase, so a row is freed as soon as it is dropped.

    Attributes:
        raw: The raw stream after the prompt. Its last token has not been fed yet.
        forced: Tokens that come next whatever the model would choose.
        anchor: The index in `raw` at which the next span to score starts, if one is being collected.
        due: What must be measured before the next token is fed.
        visible: Whether the model sees its rejected draft now.
        spent: How much of `budget` has gone since the rejection: returned tokens, and thinking that is not returned.
        positions_left: How long `raw` may get before the model runs out of positions.
    """

    def __init__(self, index: int, rules: Rules, markers: Markers | None, positions_left: int) -> None:
        self.index, self.rules, self.positions_left = index, rules, positions_left
        self.on_event = rules.on_event
        self.phase: Phase = "answer"
        self.raw: list[int] = []
        self.forced: deque[int] = deque()
        self.answer = PhaseText(rules)
        self.anchor: int | None = None
        self.due: ScoreRequest | None = None
        self.visible = self.calling_tool = self.out_of_positions = self.forked = False
        self.side_tokens = self.hedged_tokens = self.dropped_tokens = 0  # as in `CoptTrace`
        self.budget, self.spent = rules.max_new_tokens, 0
        self.finish_reason: FinishReason | None = None
        self.end_ids = {*rules.end_ids, *(markers.tool_ends if markers else ())}
        self.transcript = Transcript(rules.vocabulary, rules.max_new_tokens, bool(markers and markers.format.phrases))

    def enter(self, phase: Phase) -> None:
        self.phase = phase

    def start_answer(self, after_marker: bool = True) -> None:
        """Forget any answer so far. Unless it will follow a marker, even whitespace is part of the new one."""
        self.answer = PhaseText(self.rules, after_marker)
        self.transcript.answer_start = None if after_marker else len(self.transcript.ids)

    def append(self, token: int, marker: bool) -> int:
        """Add a token to the raw stream, and return its index there."""
        self.raw.append(token)
        if self.on_event:
            self.on_event(TokenEvent(self.index, self.phase, token, marker, self.visible))
        return len(self.raw) - 1

    def force(self, tokens: Iterable[int]) -> None:
        self.forced += tokens

    def begin_span(self, index: int | None) -> None:
        self.anchor = index

    def request_score(self, request: ScoreRequest) -> None:
        self.due = request

    def ask(self, name: str, side_pass: SidePass, after_last: bool = True) -> None:
        """Add a side pass to what is due, if the model has positions for it. It may leave out the last token."""
        tokens = (self.raw[-1], *side_pass.tokens) if after_last else side_pass.tokens
        if len(self.raw) - 1 + len(tokens) <= self.positions_left:
            due = self.due or ScoreRequest(len(self.raw), 0)
            self.due = replace(due, side_passes={**due.side_passes, name: replace(side_pass, tokens=tokens)})

    def add_answer(self, token: int, source: int | None) -> None:
        self.answer.add(token)
        self.transcript.add_answer(token, source)
        self.spent += 1

    def in_loop(self, tokens: Sequence[int]) -> bool:
        return self.rules.loops is not None and self.rules.loops(tokens)

    def finish(self, reason: FinishReason) -> None:
        cut = self.transcript.overflowed and reason in COMPLETED
        self.finish_reason, self.due = "token_limit" if cut else reason, None

    def emit(self, event: Event) -> None:
        if self.on_event:
            self.on_event(event)
