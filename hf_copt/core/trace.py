"""What a call reports about each row."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

TRACE_VERSION = 1

FinishReason = Literal["eos", "stop", "token_limit", "time_limit", "cancelled", "repeated_block"]
COMPLETED = ("eos", "stop")  # the reasons with which a row comes to its own end
Verdict = Literal["score", "too_short", "cap", "blank", "loop", "budget", "interrupted", "no_draft"]
ThinkingEnd = Literal["model", "end_token", "tool_call", "max_thinking_tokens", "budget", "loop", "interrupted"]


@dataclass(frozen=True, kw_only=True)
class CoptTrace:
    """One row's draft, verdict, thinking and answer.

    Attributes:
        draft, thinking, answer: Stripped text without markers. When the draft stands, `thinking` is empty and
            `answer == draft`.
        accepted: Whether the draft is the answer.
        verdict: Why. `score`: `kappa_a` decided. `too_short`: one token has no score, and stands. `cap`, `blank`,
            `loop`: rejected without regard to a score. `budget`: cut by the budget, or kept for want of room to
            think. `interrupted`: a deadline or a cancel ended the draft. `no_draft`: the prompt was past the point
            of drafting, and was continued by ordinary decoding.
        kappa_a: The draft's score, if it has one.
        draft_logprob: The mean log-probability of the draft's tokens, if it has a score or is one token.
        kappa_r, visible: For each chunk, its score and whether the draft was visible after it.
        thinking_end: What closed thinking: the `model`, or the reason for which the close was forced.
        raw_ids: Every token after the prompt, as fed to the model: markers and a rejected draft too.
        draft_steps: How many of `raw_ids` belong to the draft, with its skip marker and ending token.
        draft_tokens, thinking_tokens, answer_tokens: Counts without markers and end tokens.
        total_tokens: `len(raw_ids)`, which is what the row cost.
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

    @property
    def completed(self) -> bool:
        """Whether the row came to its own end, rather than being cut off."""
        return self.finish_reason in COMPLETED

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON types, with `completed` and a `format_version`."""
        return {"format_version": TRACE_VERSION, **asdict(self), "completed": self.completed}

    def to_json(self, indent: int | None = None) -> str:
        return json.dumps(self.to_dict(), indent=indent)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "CoptTrace":
        """The inverse of `to_dict`."""
        if data.get("format_version") != TRACE_VERSION:
            raise ValueError(
                f"This trace has format_version {data.get('format_version')!r}, and this hf-copt reads "
                f"{TRACE_VERSION}. Pass the result of CoptTrace.to_dict(), or upgrade hf-copt."
            )
        return cls(**{field.name: data[field.name] for field in fields(cls)})

    def __str__(self) -> str:
        score = "none" if self.kappa_a is None else f"{self.kappa_a:.4g}"
        lines = [
            f"draft:    {self.draft!r}",
            f"kappa_a:  {score}",
            f"verdict:  {'accepted' if self.accepted else 'not accepted'} ({self.verdict})",
            *([f"thinking: {self.thinking!r}"] if self.thinking else []),
            f"answer:   {self.answer!r}",
            f"tokens:   {self.total_tokens} ({self.finish_reason})",
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class Window:
    """One window of a document: its columns in `input_ids`, the question's loss after it, and whether it was kept."""

    span: tuple[int, int]
    loss: float
    kept: bool
