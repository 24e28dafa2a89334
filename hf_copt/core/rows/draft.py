"""A row's draft, from the skip marker to the verdict."""

import math

from hf_copt.core.events import VerdictEvent
from hf_copt.core.formats.markers import Markers
from hf_copt.core.rows.state import Progress, Replay
from hf_copt.core.trace import FinishReason, Verdict


class Draft:
    """Takes tokens until it has a `verdict`. If it stands, the row is then finished.

    Attributes:
        allowed: The only tokens that may follow the forced ones, where the skip marker has an alternative.
        skip_length: How many tokens of the raw stream precede the draft.
        steps: The length of the raw stream at the verdict.
        ended: Whether an end token or a stop string ended the draft, and so is no part of it.
        budget_wanted: The budget that would have let a rejection stand, if the budget overrode one.
    """

    def __init__(self, row: Progress, markers: Markers) -> None:
        self._row, self._markers, self._rules = row, markers, row.rules
        self.ids = row.text
        self.verdict: Verdict | None = None
        self.kappa: float | None = None
        self.logprob: float | None = None
        self.allowed: list[int] | None = None
        self.budget_wanted: int | None = None
        self.rejected = self.past_cap = False
        self.skip_length = self.steps = 0
        self._ending: FinishReason | None = None
        self._lead: list[int] = []

        skip, other, lead = markers.skip, markers.tool_skip, markers.draft_lead
        fork = next((i for i, (a, b) in enumerate(zip(skip, other, strict=False)) if a != b), None)
        if fork is None:
            self._force(skip, lead, complete=True)
        else:
            self._force(skip[:fork], lead[: len(lead) - len(skip) + fork], complete=False)
            self.allowed = [skip[fork], other[fork]]

    @property
    def ended(self) -> bool:
        return self._ending is not None

    @property
    def returned_length(self) -> int:
        """How many tokens the row would return if the draft stood now."""
        if not self._markers.format.phrases:
            return len(self._lead) + len(self.ids)
        return 0 if self._row.text_start is None else len(self.ids) - self._row.text_start

    @property
    def thinking_budget(self) -> int:
        hidden = 0 if self._rules.config.show_draft == "never" else len(self._row.raw)
        return min(self._rules.max_new_tokens, self._row.positions_left - hidden)

    def can_think(self) -> bool:
        rules = self._rules
        return not rules.config.ensure_answer or rules.can_think(self._markers, len(self.ids), self.thinking_budget)

    def choose_marker(self, choice: int) -> None:
        """Take one of the `allowed` tokens, and force the rest of its marker."""
        row, markers = self._row, self._markers
        row.calling_tool, self.allowed = choice != markers.skip[len(row.raw)], None
        rest = (markers.tool_skip if row.calling_tool else markers.skip)[len(row.raw) :]
        self._force(rest, rest, complete=True)

    def take(self, token: int) -> None:
        row = self._row
        if not self.ids:
            row.anchor = len(row.raw)
        row.append(token, marker=token in row.end_ids)
        if token in row.end_ids:
            self._judge("eos")
            return
        row.add_text(token)
        if row.at_stop_string():
            self._judge("stop")
        elif row.in_loop():
            if self.can_think():
                self._decide("loop", rejected=True)
            else:
                self.accept("loop", "repeated_block")

    def check_cap(self) -> None:
        if self.past_cap or not 0 < self._rules.config.draft_max_new_tokens <= len(self.ids):
            return
        if self.can_think():
            self._decide("cap", rejected=True)
        else:
            self._want_budget()
            self.past_cap, self._row.anchor = True, None

    def resolve(self, kappa: float | None, logprob: float) -> None:
        self.kappa, self.logprob = kappa, logprob
        tau = self._rules.config.tau_a
        if kappa is None:
            self.accept("too_short")
        # A score that is not a number comes from an overflow, and vouches for nothing.
        elif kappa <= tau or tau == math.inf:
            self.accept("score")
        else:
            self._reject_if_affordable("score")

    def accept(self, verdict: Verdict, cut_by: FinishReason = "token_limit") -> None:
        """Return the draft as the answer. `cut_by` is why the row ends if the draft has not ended by itself."""
        row = self._row
        self._decide(verdict, rejected=False)
        row.transcript.add(self._lead)
        for token in self.ids:
            row.transcript.add_answer(token)
        if self._ending == "eos":
            row.transcript.add_end(row.raw[-1])
        row.phase = "answer"
        row.finish(self._ending or cut_by)

    def _force(self, tokens: list[int], lead: list[int], complete: bool) -> None:
        space = self._markers.after_close if complete and self._rules.constrained else []
        self._row.forced += tokens + space
        self.skip_length += len(tokens + space)
        self._lead += lead + ([] if self._markers.format.phrases else space)

    def _judge(self, ending: FinishReason) -> None:
        self._ending = ending
        length = len(self._row.raw) - 1 - self.skip_length
        if self._row.text_start is None and self._rules.config.ensure_answer:
            self._reject_if_affordable("blank")
        elif self.past_cap:
            self.accept("budget")
        elif length < 1:
            self.accept("too_short")
        else:
            self._row.due = Replay(self.skip_length, length - 1)

    def _reject_if_affordable(self, verdict: Verdict) -> None:
        if self.can_think():
            self._decide(verdict, rejected=True)
        else:
            self._want_budget()
            self.accept("budget")

    def _want_budget(self) -> None:
        wanted = self._rules.budget_to_think(self._markers, len(self.ids))
        if wanted > self._rules.max_new_tokens:
            self.budget_wanted = wanted
        else:
            self._row.out_of_positions = True

    def _decide(self, verdict: Verdict, rejected: bool) -> None:
        row = self._row
        self.verdict, self.rejected, self.steps, row.anchor = verdict, rejected, len(row.raw), None
        row.emit(VerdictEvent(row.index, not rejected, verdict, self.kappa))
