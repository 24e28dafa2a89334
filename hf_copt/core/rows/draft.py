"""A row's draft, from the skip marker to the verdict."""

import math
from dataclasses import replace
from typing import Any

from hf_copt.core.config import is_on
from hf_copt.core.events import VerdictEvent
from hf_copt.core.formats.markers import Markers
from hf_copt.core.formats.turns import encode_result
from hf_copt.core.gates import Draft, SpanScores, accepts, score_draft, word_score
from hf_copt.core.rows.state import PhaseText, Prompt, RowState, ScoreRequest
from hf_copt.core.share import is_share
from hf_copt.core.short_result import Claim, short_result
from hf_copt.core.trace import FinishReason, Verdict

# With `give_up`, a draft is checked at these lengths. Over fewer tokens the running score says little.
GIVE_UP_FROM, GIVE_UP_EVERY = 128, 32
# A draft's result counts only if the model, asked for the draft's final answer, is this sure to give just that.
OWN_RESULT = 0.8


class DraftPhase:
    """Takes tokens until it is rejected, or has a `verdict` and has ended. If it stands, the row is then finished.

    Attributes:
        allowed: The only tokens that may follow the forced ones, where the skip marker has an alternative.
        skip_length: How many tokens of the raw stream precede the draft.
        steps: The length of the raw stream when it was rejected or ended.
        ended: Whether an end token or a stop string ended the draft.
        scores: By the name of each gate that could score it.
        kappa: The paper's score, if it was measured. For a one-word draft, the gate of that name may have more.
        running_scores: Its length and its mean negative log-probability, at each check for `give_up`.
        budget_wanted: The budget that would have let a rejection stand, if the budget overrode one.
        claim: With `confirm`, what a thought must agree with, if the draft has a short result.
    """

    def __init__(self, state: RowState, markers: Markers, prompt: Prompt) -> None:
        self._state, self._markers, self._rules, self._prompt = state, markers, state.rules, prompt
        self.text = PhaseText(state.rules)
        self.verdict: Verdict | None = None
        self.scores: dict[str, float] = {}
        self.kappa: float | None = None
        self.running_scores: list[tuple[int, float]] = []
        self.allowed: list[int] | None = None
        self.budget_wanted: int | None = None
        self.claim: Claim | None = None
        self.rejected = self._past_cap = self._calls_tool = self._judging = False
        self.skip_length = self.steps = 0
        self._ending: FinishReason | None = None
        self._lead: list[int] = []
        self._returned: int | None = None  # how many of its tokens the transcript has, once it has the lead
        tau_a = self._rules.config.tau_a
        self._share: Any = tau_a if is_share(tau_a) else None
        self._threshold = tau_a if isinstance(tau_a, float) else None

        state.enter("draft")
        skip, other, lead = markers.skip, markers.tool_skip, markers.draft_lead
        fork = next((i for i, (a, b) in enumerate(zip(skip, other, strict=False)) if a != b), None)
        if fork is None:
            self._force(skip, lead, complete=True)
        else:
            self._force(skip[:fork], lead[: len(lead) - len(skip) + fork], complete=False)
            self.allowed = [skip[fork], other[fork]]

    @property
    def ids(self) -> list[int]:
        return self.text.ids

    @property
    def ended(self) -> bool:
        return self._ending is not None

    @property
    def score(self) -> float | None:
        return self.scores.get(self._rules.gates[0].name)

    @property
    def accepted(self) -> bool:
        """Whether it stands, and not merely for lack of room."""
        lacked_room = self.verdict == "budget" and self._rules.config.ensure_answer
        return self.verdict is not None and not (self.rejected or lacked_room)

    @property
    def undecided(self) -> bool:
        """Whether the gate has still to judge it."""
        return self.verdict is None and not self._past_cap

    @property
    def expected_answer(self) -> int | None:
        """How long the answer after thinking may be, unless this was rejected too early to tell."""
        return len(self.ids) if self.ended or self._at_cap or self.verdict == "loop" else None

    @property
    def _at_cap(self) -> bool:
        return 0 < self._rules.config.draft_max_new_tokens <= len(self.ids)

    @property
    def returned_length(self) -> int:
        """How many tokens the row would return if the draft stood now."""
        if not self._markers.format.phrases:
            return len(self._lead) + len(self.ids)
        return 0 if self.text.start is None else len(self.ids) - self.text.start

    @property
    def thinking_budget(self) -> int:
        hidden = 0 if self._rules.config.show_draft == "never" else len(self._state.raw)
        return min(self._rules.max_new_tokens, self._state.positions_left - hidden)

    def can_think(self, length: int | None = None) -> bool:
        """Whether there is room to think after a draft of this `length`, or of the present one."""
        rules, length = self._rules, len(self.ids) if length is None else length
        if not rules.config.ensure_answer:
            return True
        return not self._past_cap and rules.can_think(self._markers, length, self.thinking_budget)

    def choose_marker(self, choice: int) -> None:
        """Take one of the `allowed` tokens, and force the rest of its marker."""
        state, markers = self._state, self._markers
        state.calling_tool = self._calls_tool = choice != markers.skip[len(state.raw)]
        self.allowed = None
        rest = (markers.tool_skip if self._calls_tool else markers.skip)[len(state.raw) :]
        self._force(rest, rest, complete=True)

    def take(self, token: int) -> None:
        state = self._state
        if not self.ids:
            state.begin_span(len(state.raw))
        state.append(token, marker=token in state.end_ids)
        if token in state.end_ids:
            self._judge("eos")
            return
        self.text.add(token)
        if self.text.at_stop_string() and self.returned_length > self._rules.min_tokens:
            self._judge("stop")
        elif state.in_loop(self.ids):
            if self.verdict is None and self.can_think():
                self._decide("loop", rejected=True)
            else:
                self.accept("loop", "repeated_block")
        elif self._rules.streaming and self._will_stand():
            self._return_text()
        elif self.undecided:
            self._check_under_way()

    def check_cap(self) -> None:
        rules = self._rules
        if not (self.undecided and self._at_cap):
            return
        # A draft that nobody has read may be sound, and its answer is longer than the cap by an unknown amount.
        wanted = max(rules.budget_to_think(self._markers, len(self.ids)), 2 * len(self.ids))
        if rules.judges_at_cap and self.text.start is not None:
            self._request_verdict()
        elif not rules.config.ensure_answer or self.thinking_budget >= wanted:
            self._decide("cap", rejected=True)
        else:
            self._want_budget(wanted)
            self._past_cap = True
            self._state.begin_span(None)

    def resolve(self, span: SpanScores) -> None:
        rules = self._rules
        if not self._judging:
            self._take_running_score(span)
            return
        if check := self._prompt.self_check:
            reply = span.sides.get("self_check")  # there is none if the model had no positions left for the question
            span = replace(span, no_log_odds=math.nan if reply is None else check.no_log_odds(reply))
        reply = span.sides.get("result")
        if not (self.claim and reply and self.claim.side_pass.probability(reply) >= OWN_RESULT):
            self.claim = None
        text = rules.vocabulary.decode(self.ids).strip()
        draft = Draft(text, list(self.ids), list(span.hard), self._state.index, self._prompt.text)
        self.scores = score_draft(rules.gates, draft, span)
        self.kappa = self.scores.get("kappa")
        if rules.config.ensure_answer and "soft" in rules.needs and self.ended:
            word = word_score(text, span.hard[self.text.start :])
            if word is not None and (self.kappa is None or self.kappa < word):
                self.scores["kappa"] = word
        if self.score is None:
            self._stand("too_short")
            return
        if self._share is not None:
            self._threshold = self._share._threshold(rules.gates[0].name, self.score)
        if self._threshold is not None and accepts(self.score, self._threshold):
            self._stand("score")
        else:
            self._reject_if_affordable("score")

    def accept(self, verdict: Verdict, cut_by: FinishReason = "token_limit") -> None:
        """Return the draft as the answer, by this `verdict` unless it has one.

        `cut_by` is why the row ends if the draft has not ended by itself.
        """
        state = self._state
        if self.verdict is None:
            self._decide(verdict, rejected=False)
        self.steps = len(state.raw)
        self._return_text()
        if self._ending == "eos":
            state.transcript.add_end(state.raw[-1], len(state.raw) - 1)
        state.enter("answer")
        state.finish(self._ending or cut_by)

    def stand_in(self) -> bool:
        """Return a rejected draft as the answer after all, if it is whole. Thinking must have been closed."""
        if not self.ended or self.text.start is None or self._calls_tool or self._state.calling_tool:
            return False
        self._return_from(self.text.start)
        return True

    def return_confirmed(self) -> FinishReason:
        """Return this rejected draft with its own ending, and name that. Thinking must have been closed."""
        self.stand_in()
        if self._ending == "eos":
            self._state.transcript.add_end(self._state.raw[self.steps - 1], self.steps - 1)
        return self._ending or "token_limit"

    def _will_stand(self) -> bool:
        """Whether nothing can reject the draft any more."""
        if self.text.start is None:
            return False
        config, cap = self._rules.config, self._rules.config.draft_max_new_tokens
        capped = 0 < cap < self._rules.max_new_tokens and self.can_think(cap) and not self._rules.judges_at_cap
        ungated = self._threshold == math.inf and not capped and self._rules.loops is None and config.give_up is None
        return self.verdict is not None or ungated or not self.can_think()

    def _check_under_way(self) -> None:
        """Ask for the score with which `judge_after` or `give_up` decides now, if there is room to think."""
        config, length = self._rules.config, len(self.ids)
        if length >= (config.judge_after or math.inf) and self.text.start is not None and self.can_think():
            self._request_verdict()
        elif config.give_up is not None and length >= GIVE_UP_FROM and not length % GIVE_UP_EVERY and self.can_think():
            checked = self.running_scores[-1][0] if self.running_scores else 0
            self._state.request_score(ScoreRequest(self.skip_length + checked, length - checked, running=True))

    def _take_running_score(self, span: SpanScores) -> None:
        checked, earlier = self.running_scores[-1] if self.running_scores else (0, 0.0)
        score, limit = (checked * earlier - sum(span.hard)) / len(self.ids), self._rules.config.give_up
        self.running_scores.append((len(self.ids), score))
        if limit is not None and not accepts(score, limit):
            self._decide("gave_up", rejected=True)

    def _stand(self, verdict: Verdict) -> None:
        if self.ended:
            self.accept(verdict)
            return
        self._decide(verdict, rejected=False)
        if self._rules.streaming:
            self._return_text()

    def _return_text(self) -> None:
        if self._returned is None:
            self._state.transcript.add(self._lead)
        self._return_from(self._returned or 0)
        self._returned = len(self.ids)

    def _return_from(self, first: int) -> None:
        for index in range(first, len(self.ids)):
            self._state.add_answer(self.ids[index], self.skip_length + index)

    def _force(self, tokens: list[int], lead: list[int], complete: bool) -> None:
        space = self._markers.after_close if complete and self._rules.constrained else []
        self._state.force(tokens + space)
        self.skip_length += len(tokens + space)
        self._lead += lead + ([] if self._markers.format.phrases else space)

    def _judge(self, ending: FinishReason) -> None:
        self._ending = ending
        if self.text.start is None and self._rules.config.ensure_answer:
            self._reject_if_affordable("blank")
        elif not self.undecided:
            self.accept("budget")
        elif self.ids:
            self._request_verdict()
        elif self._rules.gates[0].name == "kappa" or self._threshold == math.inf:
            self.accept("too_short")
        else:
            self._reject_if_affordable("blank")

    def _request_verdict(self) -> None:
        state, markers, check = self._state, self._markers, self._prompt.self_check
        fed = len(state.raw) - 1 - self.skip_length
        replayed = max(0, fed - 1) if "soft" in self._rules.needs else 0
        self._judging = True
        state.request_score(ScoreRequest(self.skip_length, len(self.ids), replayed))
        if check and state.raw[-1] in markers.tool_ends and check.tokens[0] in markers.close:
            # gpt-oss ends a call with a token of its own, in place of the one that ends any other message.
            state.ask("self_check", replace(check, tokens=check.tokens[1:]))
        elif check:  # an end token is no part of the text
            state.ask("self_check", check, after_last=self._ending != "eos")
        if self.ended and is_on(self._rules.config.confirm):
            self._ask_for_result()

    def _ask_for_result(self) -> None:
        """Have the model check the result that the text seems to end in. After the verdict, the draft is erased."""
        rules, markers = self._rules, self._markers
        text = rules.vocabulary.decode(self.ids).strip()
        # Where a tool call has a channel of its own, closing the thought would rule the call out.
        tools = markers.tool_skip or any(opener in text for opener in markers.format.tool_call_openers)
        if tools or rules.config.task_type == "math" or not self.can_think():
            return
        if (result := short_result(text)) and (asked := encode_result(rules.vocabulary, result)):
            self.claim = Claim(result, asked, len(self.ids), len(self._state.raw))
            pause = rules.vocabulary.encode(rules.paragraph_end) or ()
            self._state.ask("result", replace(asked, tokens=(*pause, *asked.tokens)), after_last=self._ending != "eos")

    def _reject_if_affordable(self, verdict: Verdict) -> None:
        if self.can_think():
            self._decide(verdict, rejected=True)
        else:
            self._want_budget(self._rules.budget_to_think(self._markers, len(self.ids)))
            self._stand("budget")

    def _want_budget(self, wanted: int) -> None:
        if wanted > self._rules.max_new_tokens:
            self.budget_wanted = wanted
        else:
            self._state.out_of_positions = True

    def _decide(self, verdict: Verdict, rejected: bool) -> None:
        state = self._state
        self.verdict, self.rejected, self.steps = verdict, rejected, len(state.raw)
        state.begin_span(None)
        if self._share is not None and verdict != "interrupted":
            self._share._count(rejected)
        gate = self._rules.gates[0].name
        state.emit(VerdictEvent(state.index, self.accepted, verdict, self.kappa, gate, self.score, self._threshold))
