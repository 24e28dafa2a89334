"""What a call reports about each row."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

TRACE_VERSION = 4

FinishReason = Literal["eos", "stop", "token_limit", "time_limit", "cancelled", "repeated_block", "no_answer"]
COMPLETED = ("eos", "stop")  # the reasons with which a row comes to its own end
Verdict = Literal["score", "too_short", "cap", "gave_up", "blank", "loop", "budget", "interrupted", "no_draft"]
ThinkingEnd = Literal[
    "model", "confident", "confirmed", "end_token", "tool_call", "max_thinking_tokens", "budget", "loop", "interrupted"
]
_SERIES = ("running_scores", "readiness", "confirmations")  # fields that list pairs of a length and a score


@dataclass(frozen=True, kw_only=True)
class CoptTrace:
    """One row's draft, verdict, thinking and answer.

    Attributes:
        draft, thinking, answer: Stripped text without markers. When the draft stands, `thinking` is empty and
            `answer == draft`. A row that is cut off in thinking has its draft as `answer`, and is not `accepted`.
        accepted: Whether the draft passed, and so is the answer. With the verdict `budget`, or if it was `confirmed`,
            it is the answer all the same.
        verdict: Why. `score`: the gate decided. `too_short`: one token has no `kappa_a`, and stands, with
            `ensure_answer=False` or `judge_after=1`. `cap`, `gave_up`, `blank`, `loop`: rejected without regard to the
            gate. `budget`: cut by the budget, or kept for want of room to think. `interrupted`: a deadline or a cancel
            ended the draft. `no_draft`: `draft=False`, or the prompt was past the point of drafting and was continued
            by ordinary decoding.
        gate, score: The gate in force, and the draft's score by it, if it has one.
        scores: The score by each gate for which enough was measured.
        kappa_a: The paper's score, if it was measured.
        draft_logprob: The mean log-probability of the draft's tokens, if it has a score or is one token.
        kappa_r, visible: For each chunk, its score and whether the draft was visible after it.
        thinking_end: What closed thinking: the `model`, or the reason for which the close was forced.
        raw_ids: Every token after the prompt, as fed to the model: markers and a rejected draft too.
        draft_steps: How many of `raw_ids` belong to the draft, with its skip marker and ending token.
        draft_tokens, thinking_tokens, answer_tokens: Counts without markers and end tokens.
        total_tokens: `len(raw_ids)`.
        running_scores: With `give_up`, the draft's length and its running score at each check.
        readiness: With `early_exit`, the thought's length and the probability of "yes" at each side pass.
        result: With `confirm`, the short result that the draft ends in, if it has one.
        confirmations: The thought's length and the probability that it gave `result`, at each side pass.
        side_tokens: The tokens of side passes: those of the self-check, the early exit and `confirm`.
        hedged_tokens: How many of `raw_ids` a hedge chose beside the draft.
        dropped_tokens: The tokens of a hedge that was not needed, with those of its side passes.
    """

    draft: str
    thinking: str
    answer: str
    accepted: bool
    verdict: Verdict
    kappa_a: float | None
    draft_logprob: float | None
    kappa_r: list[float | None]
    visible: list[bool]
    thinking_end: ThinkingEnd | None
    finish_reason: FinishReason
    raw_ids: list[int]
    draft_steps: int
    draft_tokens: int
    thinking_tokens: int
    answer_tokens: int
    total_tokens: int
    gate: str = "kappa"
    score: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    running_scores: list[tuple[int, float]] = field(default_factory=list)
    readiness: list[tuple[int, float]] = field(default_factory=list)
    result: str | None = None
    confirmations: list[tuple[int, float]] = field(default_factory=list)
    side_tokens: int = 0
    hedged_tokens: int = 0
    dropped_tokens: int = 0

    @property
    def completed(self) -> bool:
        """Whether the row came to its own end, rather than being cut off."""
        return self.finish_reason in COMPLETED

    @property
    def stood(self) -> bool:
        """Whether the draft is the answer with no thinking: it was `accepted`, or there was no room to think."""
        return self.accepted or self.verdict == "budget"

    @property
    def confirmed(self) -> bool:
        """Whether the draft was rejected, but is the answer because the thought came to its result."""
        return self.thinking_end == "confirmed"

    @property
    def steps(self) -> int:
        """How many steps the reply was waited for. Side passes are not counted."""
        return self.total_tokens - self.hedged_tokens

    def to_dict(self) -> dict[str, Any]:
        """The fields as strict JSON types, with `completed`, `steps` and `format_version`. NaN and inf become text."""
        data = _convert_scores(asdict(self), lambda score: score if math.isfinite(score) else str(score), list)
        return {"format_version": TRACE_VERSION, **data, "completed": self.completed, "steps": self.steps}

    def to_json(self, indent: int | None = None) -> str:
        return json.dumps(self.to_dict(), indent=indent)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "CoptTrace":
        """The inverse of `to_dict`, in this release or an earlier one."""
        if data.get("format_version") not in range(1, TRACE_VERSION + 1):
            raise ValueError(
                f"This trace has format_version {data.get('format_version')!r}, and this hf-copt reads up to "
                f"{TRACE_VERSION}. Pass the result of CoptTrace.to_dict(), or upgrade hf-copt."
            )
        current = _convert_scores(_migrated(data), float, tuple)
        return cls(**{entry.name: current[entry.name] for entry in fields(cls)})

    def __str__(self) -> str:
        score = "none" if self.score is None else f"{self.score:.4g}"
        lines = [
            f"draft:    {self.draft!r}",
            f"kappa_a:  {score}"
            if self.gate == "kappa" and self.score == self.kappa_a
            else f"score:    {score} ({self.gate})",
            f"verdict:  {'accepted' if self.accepted else 'not accepted'} ({self.verdict})",
            *([f"thinking: {self.thinking!r}"] if self.thinking else []),
            *([f"result:   {self.result!r}, which the thought confirmed"] if self.confirmed else []),
            f"answer:   {self.answer!r}",
            f"tokens:   {self.total_tokens} ({self.finish_reason})",
        ]
        return "\n".join(lines)


def _migrated(data: Mapping[str, Any]) -> dict[str, Any]:
    """A trace's fields, with those that earlier versions lack."""
    logprob = data["draft_logprob"]
    known = {"kappa": data["kappa_a"], "logprob": None if logprob is None else -float(logprob)}
    scores = {gate: score for gate, score in known.items() if score is not None}
    since_2 = {"gate": "kappa", "score": data["kappa_a"], "scores": scores}
    since_3 = {"running_scores": [], "readiness": [], "side_tokens": 0, "hedged_tokens": 0, "dropped_tokens": 0}
    return {**since_2, **since_3, "result": None, "confirmations": [], **data}


def _convert_scores(data: dict[str, Any], convert: Callable[[Any], Any], pair: type) -> dict[str, Any]:
    def optional(score: Any) -> Any:
        return None if score is None else convert(score)

    return data | {
        **{name: optional(data[name]) for name in ("kappa_a", "draft_logprob", "score")},
        **{name: [pair((at, convert(score))) for at, score in data[name]] for name in _SERIES},
        "kappa_r": [optional(score) for score in data["kappa_r"]],
        "scores": {gate: convert(score) for gate, score in data["scores"].items()},
    }


@dataclass(frozen=True)
class Window:
    """One window of a document: its columns in `input_ids`, the question's loss after it, and whether it was kept."""

    span: tuple[int, int]
    loss: float
    kept: bool
