"""One row's way through draft, verdict, thinking and answer. Plain Python: no model and no tensors.

Each step the loop calls `advance` with the sampler's choice, and feeds the model the token that it returns. If `due`
is then set, the loop scores that replay and passes the result to `resolve` before it feeds the token.
"""

from hf_copt.core.formats.markers import Markers
from hf_copt.core.rows.chunks import Chunks
from hf_copt.core.rows.draft import Draft
from hf_copt.core.rows.rules import Rules
from hf_copt.core.rows.state import Progress
from hf_copt.core.rows.thinking import Thinking
from hf_copt.core.trace import CoptTrace, FinishReason


class Row(Progress):
    """One sequence. Without `markers` it has no draft, and is decoded in the ordinary way, as one answer."""

    def __init__(self, index: int, rules: Rules, markers: Markers | None, positions_left: int) -> None:
        super().__init__(index, rules, markers, positions_left)
        self.markers = markers
        self.draft = Draft(self, markers) if markers else None
        self.chunks = Chunks(self)
        self._thinking: Thinking | None = None

    @property
    def _drafting(self) -> Draft | None:
        return self.draft if self.phase == "draft" else None

    @property
    def _still_thinking(self) -> Thinking | None:
        return self._thinking if self.phase == "thinking" else None

    @property
    def draft_steps(self) -> int:
        return self.draft.steps if self.draft else 0

    @property
    def just_rejected(self) -> bool:
        """Whether the last token of `raw` is the ending token of a rejected draft."""
        return self._thinking is not None and len(self.raw) == self.draft_steps

    @property
    def thinks_from_prompt(self) -> bool:
        """Whether thinking would start from the logits at the prompt's end, since the prompt has opened it."""
        return self.markers is not None and not self.markers.open

    @property
    def scores_ahead(self) -> bool:
        """Whether this row may still ask for a replay."""
        return not self._drafting.past_cap if self._drafting else self.chunks.size > 0

    @property
    def history(self) -> list[int]:
        """What logits processors see after the prompt."""
        return self.raw[self.draft_steps :] if self._thinking else self.raw

    @property
    def returned_length(self) -> int:
        """How many tokens the row would return if it ended now."""
        return self._drafting.returned_length if self._drafting else len(self.transcript.ids)

    @property
    def allowed(self) -> list[int] | None:
        """The only tokens that the sampler may choose now, if there are such."""
        return self._drafting.allowed if self._drafting and not self.forced else None

    @property
    def constrained(self) -> bool:
        """Whether a constraint applies to the next token."""
        return self.phase != "thinking" and not (self.forced or self.allowed or self.calling_tool)

    def vetoes(self, token: int) -> bool:
        """Whether the sampler must choose again, because `token` would break the transcript."""
        if self.markers is None or not self.rules.config.ensure_answer or self.forced or self.allowed:
            return False
        if token in self.end_ids:
            final = not self._drafting.can_think() if self._drafting else self.phase == "answer"
            return final and self.text_start is None
        fmt = self.markers.format
        # A tool call in a channel of its own may be a preamble, which the final channel then follows.
        if fmt.phrases or (self.calling_tool and fmt.tool_call_closers):
            return False
        banned = [fmt.open_marker.strip()] + ([] if self.phase == "thinking" else [fmt.close_marker.strip()])
        return self.rules.vocabulary.completed(banned, self.text, token) is not None

    def advance(self, choice: int) -> int:
        """Take one step, and return the token that joins the raw stream: `choice`, or one in its place."""
        if self._drafting and self.allowed:
            self._drafting.choose_marker(choice)
        elif self._still_thinking and not self.forced:
            choice = self._still_thinking.intercept(choice)
        if self.forced:
            self._take_forced(self.forced.popleft())
        elif self._drafting:
            self._drafting.take(choice)
        elif self._still_thinking:
            self._still_thinking.take(choice)
        else:
            self._take_answer(choice)
        self._settle()
        return self.raw[-1]

    def resolve(self, kappa: float, logprob: float) -> None:
        """Take the score of the replay that was `due`, and the mean hard log-probability of its tokens."""
        replay, self.due = self.due, None
        if self._drafting:
            self._drafting.resolve(kappa if replay and replay.count else None, logprob)
            self._settle()
        else:
            self.chunks.resolve(kappa)

    def interrupt(self, reason: FinishReason) -> None:
        """End now: return the draft so far, or close the thinking block."""
        if self._drafting:
            self._drafting.accept("interrupted", reason)
            return
        if self._still_thinking:
            self._still_thinking.close("interrupted")
        self.finish(reason)

    def stop_at(self, length: int) -> None:
        """A stopping criterion fired when it had seen `length` tokens of the answer."""
        ended_there = self.finish_reason == "eos" and length == self.transcript.answer_length
        del self.text[max(0, len(self.text) - self.transcript.cut_answer(length)) :]
        self.finish_reason, self.due = "eos" if ended_there else "stop", None

    def trace(self) -> CoptTrace:
        draft, thinking, decode = self.draft, self._thinking, self.rules.vocabulary.decode
        verdict = draft.verdict if draft else "no_draft"
        if self.finish_reason is None or verdict is None:
            raise RuntimeError("A row has a trace only once it has finished.")
        draft_ids, accepted = draft.ids if draft else [], draft is not None and not draft.rejected
        answer = thinking.text if thinking and thinking.math else decode(self.transcript.answer_ids).strip()
        return CoptTrace(
            draft=answer if accepted else decode(draft_ids).strip(),
            thinking=thinking.text if thinking else "",
            answer=answer,
            accepted=accepted,
            verdict=verdict,
            kappa_a=draft.kappa if draft else None,
            draft_logprob=draft.logprob if draft else None,
            kappa_r=self.chunks.scores,
            visible=self.chunks.visibility,
            thinking_end=thinking.end if thinking else None,
            finish_reason=self.finish_reason,
            raw_ids=self.raw,
            draft_steps=self.draft_steps,
            draft_tokens=len(draft_ids),
            thinking_tokens=len(thinking.ids) if thinking else 0,
            answer_tokens=0 if self.phase == "thinking" else len(self.text),
            total_tokens=len(self.raw),
        )

    def _take_forced(self, token: int) -> None:
        self.append(token, marker=not (self.markers and token in self.markers.tool_openers))
        self.chunks.restart()
        if self._thinking and self._thinking.math_ending and not self.forced:
            self.transcript.add_end(token)
            self.finish(self._thinking.math_ending)

    def _take_answer(self, token: int) -> None:
        self.append(token, marker=token in self.end_ids)
        if token in self.end_ids:
            self.transcript.add_end(token)
            self.finish("eos")
            return
        self.add_answer([token])
        if self.at_stop_string():
            self.finish("stop")
        elif self.in_loop():
            self.finish("repeated_block")
        else:
            self.chunks.count()

    def _settle(self) -> None:
        """Apply the limits, and open thinking if the draft has been rejected."""
        if self.done or (self._drafting and self.due):
            return
        if (draft := self._drafting) and self.markers:
            if not draft.rejected and self._exhausted():
                draft.accept("budget")
            elif not draft.rejected:
                draft.check_cap()
            if not draft.rejected:
                return
            self._open_thinking(draft, self.markers)
        thinking = self._still_thinking
        if self._exhausted():
            if thinking:
                thinking.cut_off()
            self.finish("token_limit")
        elif thinking:
            thinking.check_length()

    def _open_thinking(self, draft: Draft, markers: Markers) -> None:
        self.budget = draft.thinking_budget
        if self.rules.config.show_draft == "never":
            self.positions_left += len(self.raw)
        else:
            self.chunks.start(len(self.raw) - 1 if draft.ended else len(draft.ids))
        self._thinking = Thinking(self, markers, self.chunks, len(draft.ids))

    def _exhausted(self) -> bool:
        if self.draft and not self.rules.config.ensure_answer:
            used = len(self.raw) - self.draft.skip_length
            budget = self.rules.max_new_tokens
        else:
            # Leading whitespace that `plain` does not return counts too, or a blank draft would have no end.
            used, budget = max(self.returned_length, len(self.text)) if self._drafting else self.spent, self.budget
        at_last_position = len(self.raw) >= self.positions_left
        self.out_of_positions |= (at_last_position or used >= budget) and used < self.rules.max_new_tokens
        return at_last_position or used >= budget
