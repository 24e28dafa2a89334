"""One row's way through draft, verdict, thinking and answer. Plain Python: no model and no tensors.

Each step a back end has its sampler obey `next_choice`, calls `advance` with the token that was chosen, and feeds the
model the token that this returns. If `due` is then set, it measures that span and passes the result to `resolve` before
it feeds the token. `hedging.py` tells how a second row may think beside the draft.
"""

from bisect import bisect_right
from collections.abc import Set

from hf_copt.core.events import Event, Phase
from hf_copt.core.formats.detection import opens_thinking
from hf_copt.core.formats.markers import Markers
from hf_copt.core.gates import SpanScores
from hf_copt.core.rows.choice import Choice
from hf_copt.core.rows.chunks import Chunks
from hf_copt.core.rows.draft import DraftPhase
from hf_copt.core.rows.rules import Rules
from hf_copt.core.rows.state import Prompt, RowState, ScoreRequest
from hf_copt.core.rows.thinking import ThinkingPhase
from hf_copt.core.rows.tracing import build_trace
from hf_copt.core.trace import COMPLETED, CoptTrace, FinishReason


class Row:
    """One sequence.

    If its prompt is `fresh` or `open`, it drafts or opens thinking. Otherwise it `continues` in the ordinary way, but
    any thinking is still capped and kept apart from the answer. Without `markers`, everything is the answer.

    Attributes:
        hedge: The row that thinks beside this one's draft, while there is one.
        moves: If this row `is_hedge`, the choices and the scores that it was given, in order.
    """

    def __init__(
        self,
        index: int,
        rules: Rules,
        markers: Markers | None,
        positions_left: int,
        prompt: Prompt | None = None,
        is_hedge: bool = False,
    ) -> None:
        self.state = state = RowState(index, rules, markers, positions_left)
        self.index, self.rules, self.markers, self.is_hedge = index, rules, markers, is_hedge
        self.prompt = prompt = prompt or Prompt()
        self.raw, self.transcript = state.raw, state.transcript
        self.chunks = Chunks(state)
        self.draft: DraftPhase | None = None
        self.hedge: Row | None = None
        self.continues = markers is None or prompt.state not in ("fresh", "open")
        self.thinking: ThinkingPhase | None = None
        self.moves: list[int | SpanScores] = []
        self._draft_stood_in = False
        self._may_add_nothing = markers is None or prompt.state == "underway"
        if is_hedge:
            state.on_event = None
        if markers is None or prompt.state in ("closed", "underway"):
            state.start_answer(after_marker=False)
        elif self.continues:
            self._think(markers).check_length()
        elif is_hedge or rules.config.draft is False or not prompt.drafts:
            state.budget = min(state.budget, positions_left)
            self._think(markers, opens=True).check_length()
        else:
            self.draft = DraftPhase(state, markers, prompt)

    @property
    def phase(self) -> Phase:
        return self.state.phase

    @property
    def done(self) -> bool:
        return self.state.finish_reason is not None

    @property
    def due(self) -> ScoreRequest | None:
        return self.state.due

    @property
    def end_ids(self) -> Set[int]:
        return self.state.end_ids

    @property
    def positions_left(self) -> int:
        """How many more tokens the model has positions for."""
        return self.state.positions_left - len(self.raw)

    @property
    def out_of_positions(self) -> bool:
        """Whether the model's positions left it less room than its budget."""
        return self.state.out_of_positions

    @property
    def span_start(self) -> int | None:
        """The index in `raw` at which the next draft or chunk to score starts, if one is being collected."""
        return self.state.anchor

    @property
    def chunk_left(self) -> int | None:
        return self.chunks.left

    def stop_chunks(self) -> None:
        """Score no more chunks, and leave the draft shown or hidden as it is."""
        self.chunks.stop()

    def emit(self, event: Event) -> None:
        self.state.emit(event)

    def hidden(self, index: int | None = None) -> range:
        """The indices in `raw` that the model does not see when it is fed `raw[index]`, or the last token."""
        index, steps = len(self.raw) - 1 if index is None else index, self.draft_steps
        if not self.rejected or index < steps - 1:
            return range(0)
        shown = bisect_right(self.chunks.switches, index) % 2
        return range(steps - 1 if shown else 0, steps)  # the ending token is never shown again

    def context(self, stop: int | None = None) -> list[int]:
        """What the model sees now of `raw[:stop]`."""
        raw, hidden = self.raw[:stop], self.hidden()
        return raw[: hidden.start] + raw[hidden.stop :]

    @property
    def text(self) -> list[int]:
        """The chosen tokens of the present phase."""
        return (self._drafting or self._still_thinking or self.state.answer).ids

    @property
    def _drafting(self) -> DraftPhase | None:
        return self.draft if self.state.phase == "draft" else None

    @property
    def _still_thinking(self) -> ThinkingPhase | None:
        return self.thinking if self.state.phase == "thinking" else None

    @property
    def draft_steps(self) -> int:
        return self.draft.steps if self.draft else 0

    @property
    def rejected(self) -> bool:
        return self.draft is not None and self.draft.rejected

    @property
    def past_draft(self) -> bool:
        """Whether its tokens take a draft's place. With `index`, this names a text that a hedge may begin."""
        return self.is_hedge or self.rejected

    @property
    def just_rejected(self) -> bool:
        """Whether the last token of `raw` is the ending token of a rejected draft."""
        return self.rejected and len(self.raw) == self.draft_steps

    @property
    def thinks_from_prompt(self) -> bool:
        """Whether thinking would start from the logits at the prompt's end, since the prompt has opened it."""
        return not self.continues and self.markers is not None and not self.markers.open

    @property
    def scores_ahead(self) -> bool:
        """Whether this row may still ask for the scores of a span."""
        return self._drafting.undecided if self._drafting else self.chunks.size > 0

    @property
    def history(self) -> list[int]:
        """What logits processors see after the prompt."""
        return self.raw[self.draft_steps :] if self.rejected else self.raw

    def next_choice(self) -> Choice:
        """What a sampler must know to choose the next token. It holds until the row moves."""
        return Choice(self.state, self.markers, self.draft, self.thinking)

    def advance(self, choice: int) -> int:
        """Take one step, and return the token that joins the raw stream: `choice`, or one in its place."""
        forced = self.state.forced
        if self.is_hedge:
            self.moves.append(choice)
        if self._drafting and self._drafting.allowed and not forced:
            self._drafting.choose_marker(choice)
        elif self._still_thinking and not forced:
            choice = self._still_thinking.intercept(choice)
        if forced:
            self._take_forced(forced.popleft())
        elif self._drafting:
            self._drafting.take(choice)
        elif self._still_thinking:
            self._still_thinking.take(choice)
        else:
            self._take_answer(choice)
        self._settle()
        return self.raw[-1]

    def resolve(self, scores: SpanScores) -> None:
        """Take what was measured for the request that was `due`."""
        request, self.state.due = self.due, None
        if request is None:
            raise RuntimeError("A row was given scores, but none were due.")
        if self.is_hedge:
            self.moves.append(scores)
        self.state.side_tokens += sum(len(request.side_passes[name].tokens) for name in scores.sides)
        if self._drafting:
            self._drafting.resolve(scores)
            self._settle()
            return
        if request.length:
            self.chunks.resolve(scores.kappa)
        if self.thinking:
            self.thinking.resolve(scores.sides)

    @property
    def may_be_rejected(self) -> bool:
        return (draft := self._drafting) is not None and draft.undecided and draft.can_think()

    def drop_hedge(self) -> None:
        if (hedge := self.hedge) is not None:
            hedge.state.finish("cancelled")
            self.hedge, self.state.dropped_tokens = None, len(hedge.raw) + hedge.state.side_tokens

    def interrupt(self, reason: FinishReason) -> None:
        """End now. A draft is returned as far as it has got; a rejected one, if there is no other answer."""
        self.drop_hedge()
        if self._drafting:
            self._drafting.accept("interrupted", reason)
            return
        if self._still_thinking:
            self._still_thinking.close("interrupted")
        self._fall_back_on_draft()
        self.state.finish(reason)

    def stop_at(self, length: int) -> None:
        """A stopping criterion fired when it had seen `length` tokens of the answer."""
        state = self.state
        self.drop_hedge()
        if self._drafting:  # it was being streamed
            self._drafting.accept("interrupted")
        ended_there = state.finish_reason == "eos" and length == len(self.transcript.watched)
        del state.answer.ids[max(0, len(state.answer.ids) - self.transcript.cut_answer(length)) :]
        if not (ended_there or self._draft_stood_in):
            state.finish_reason, state.due = "stop", None

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the row ended, if it has. One that has nothing to show did not come to its own end."""
        reason = self.state.finish_reason
        # A tool call may end a turn inside thinking.
        if reason not in COMPLETED or self._may_add_nothing or self.phase == "thinking" or self._answer_text():
            return reason
        return "no_answer"

    def trace(self) -> CoptTrace:
        return build_trace(self.state, self.draft, self.thinking, self.chunks, self._answer_text(), self.finish_reason)

    def _think(self, markers: Markers, opens: bool = False) -> ThinkingPhase:
        self.thinking = ThinkingPhase(self.state, markers, self.chunks, self.prompt.early_exit, opens, self.draft)
        return self.thinking

    def _answer_text(self) -> str:
        if self.thinking and self.thinking.math:
            return self.thinking.text
        return self.rules.vocabulary.decode(self.transcript.answer_ids).strip()

    def _fall_back_on_draft(self) -> bool:
        if self.draft and self.thinking and not self.thinking.math and self.next_choice().at_first_word:
            self._draft_stood_in = self.draft.stand_in()
        return self._draft_stood_in

    def _take_forced(self, token: int) -> None:
        state = self.state
        # The opener of a tool call is forced after the closing sequence, and is text.
        state.append(token, marker=not (state.calling_tool and len(state.forced) < len(state.answer.ids)))
        self.chunks.restart()
        if self.thinking and self.thinking.math_ending and not state.forced:
            self.transcript.add_end(token, None)
            state.finish(self.thinking.math_ending)

    def _take_answer(self, token: int) -> None:
        state = self.state
        if token in state.end_ids:
            source = state.append(token, marker=True)
            # It was vetoed, yet nothing else was allowed.
            stood_in = self.rules.config.ensure_answer and self._fall_back_on_draft()
            # In math mode it may stand for the close marker that was chosen.
            self.transcript.add_end(token, None if self.thinking and self.thinking.math else source)
            state.finish("no_answer" if stood_in else "eos")
        elif self.markers and self._opens_thinking(token, self.markers):
            source = state.append(token, marker=True)
            self._think(self.markers)
            self.transcript.add([token], source)
            self._may_add_nothing = False
            state.spent += 1
        else:
            state.add_answer(token, state.append(token, marker=False))
            if len(self.transcript.ids) > self.rules.min_tokens and state.answer.at_stop_string():
                state.finish("stop")
            elif state.in_loop(state.answer.ids):
                state.finish("repeated_block")
            else:
                self.chunks.count()

    def _opens_thinking(self, token: int, markers: Markers) -> bool:
        if self.draft or self.thinking:
            return False
        vocabulary, fmt = self.rules.vocabulary, markers.format
        if vocabulary.completed([fmt.open_marker.strip()], self.text, token) is None:
            return False
        return opens_thinking(fmt, vocabulary, vocabulary.decode([*self.text, token]))

    def _settle(self) -> None:
        """Apply the limits, and open thinking if the draft has been rejected."""
        self._apply_limits()
        if self.hedge and (self.done or not (self.rejected or self.may_be_rejected)):
            self.drop_hedge()

    def _apply_limits(self) -> None:
        if self.done or (self._drafting and self.due):
            return
        if (draft := self._drafting) and self.markers:
            if not draft.rejected and self._exhausted():
                draft.accept("budget")
            elif not draft.rejected:
                draft.check_cap()
            if not draft.rejected:
                return
            if self.rules.role == "draft":
                self.state.enter("answer")
                self.state.finish("cancelled")
                return
            self._open_thinking(draft, self.markers)
        thinking = self._still_thinking
        if self._exhausted():
            if thinking:
                thinking.cut_off()
            self.state.finish("token_limit")
        elif thinking:
            thinking.check_length()

    def _open_thinking(self, draft: DraftPhase, markers: Markers) -> None:
        state = self.state
        state.budget = draft.thinking_budget
        if self.rules.config.show_draft == "never":
            state.positions_left += len(self.raw)
        else:
            self.chunks.start(len(self.raw) - 1 if draft.ended else len(draft.ids))
        self._think(markers, opens=True)

    def _exhausted(self) -> bool:
        state = self.state
        if self.draft and not self.rules.config.ensure_answer:
            used, budget = len(self.raw) - self.draft.skip_length, self.rules.max_new_tokens
        else:
            # Leading whitespace that `plain` does not return counts too, or a blank draft would have no end.
            used = max(self._drafting.returned_length, len(self.text)) if self._drafting else state.spent
            budget = state.budget
        at_last_position = len(self.raw) >= state.positions_left
        state.out_of_positions |= (at_last_position or used >= budget) and used < self.rules.max_new_tokens
        return at_last_position or used >= budget
