"""What `/metrics` gains."""

import logging
import math
from functools import cache

from prometheus_client import Counter, Gauge, Histogram

from hf_copt.core.trace import CoptTrace

# The gates' scores lie between 0 and about 3. A negative `kappa_a` is in the first bucket.
SCORE_BUCKETS = (0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.5, 2, 3)
SECONDS_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 30, 60, 120, 300, 600)
Z_95 = 1.96

_VERDICT = ["accepted", "verdict"]
DRAFTS = Counter("copt:drafts", "Drafts that got a verdict.", _VERDICT)
CONFIRMED = Counter("copt:confirmed", "Rejected drafts that their thought confirmed.")
SCORES = Histogram("copt:score", "Drafts' scores; higher is more doubt.", ["gate"], buckets=SCORE_BUCKETS)
TOKENS = Counter("copt:tokens", "Tokens spent on replies, by what they were for.", ["phase"])
REPLIES = Counter("copt:replies", "Choices that ended, by the trace's finish reason.", ["finish_reason"])
FIRST_TOKEN = Histogram("copt:first_token_seconds", "Until a client has any answer.", _VERDICT, buckets=SECONDS_BUCKETS)
DURATION = Histogram("copt:reply_seconds", "Until a choice has ended.", _VERDICT, buckets=SECONDS_BUCKETS)
WAITING = Gauge("copt:waiting", "Choices that wait for room in the worker extension.", multiprocess_mode="livesum")
AUDITS = Counter("copt:audits", "Sampled drafts, by the top of their score's bucket.", ["accepted", "score", "outcome"])
OVERTURNED = Gauge(
    "copt:overturned",
    "The share of accepted and confirmed drafts that thinking overturns, with its 95% interval.",
    ["bound"],
    multiprocess_mode="liveall",
)

logger = logging.getLogger("vllm.hf_copt")


def tokens_by_phase(trace: CoptTrace) -> dict[str, int]:
    """Without `side` and `dropped` they add up to `total_tokens`. A draft that stands or is confirmed is the answer."""
    rejected = 0 if trace.stood or trace.confirmed else trace.draft_tokens
    # A rejected draft that stands in for the answer was paid for once.
    answer = min(trace.answer_tokens, trace.total_tokens - (0 if trace.stood or trace.confirmed else trace.draft_steps))
    text = {"rejected_draft": rejected, "thinking": trace.thinking_tokens, "answer": answer}
    markers = max(0, trace.total_tokens - sum(text.values()))
    return text | {"markers": markers, "side": trace.side_tokens, "dropped": trace.dropped_tokens}


def record_reply(trace: CoptTrace, first_token: float | None, seconds: float) -> None:
    REPLIES.labels(trace.finish_reason).inc()
    record_draft(trace)
    CONFIRMED.inc(trace.confirmed)
    for phase, count in tokens_by_phase(trace).items():
        TOKENS.labels(phase).inc(count)
    if trace.finish_reason != "cancelled":
        DURATION.labels(_passed(trace), trace.verdict).observe(seconds)
        if first_token is not None:
            FIRST_TOKEN.labels(_passed(trace), trace.verdict).observe(first_token)


def record_draft(trace: CoptTrace) -> None:
    if trace.verdict not in ("no_draft", "interrupted"):
        DRAFTS.labels(_passed(trace), trace.verdict).inc()
    if trace.verdict == "budget":
        _warn_of_budget()
    for gate, score in trace.scores.items():
        if math.isfinite(score):  # a NaN would spoil the histogram's sum for good
            SCORES.labels(gate).observe(score)


def record_audit(draft: CoptTrace, outcome: str) -> None:
    bucket = "none" if draft.score is None else next((top for top in SCORE_BUCKETS if draft.score <= top), "+Inf")
    AUDITS.labels("confirmed" if draft.confirmed else _passed(draft), bucket, outcome).inc()


def record_overturned(overturned: int, compared: int) -> None:
    """The interval is Wilson's."""
    middle = (overturned + Z_95**2 / 2) / (compared + Z_95**2)
    reach = Z_95 * math.sqrt(overturned * (1 - overturned / compared) + Z_95**2 / 4) / (compared + Z_95**2)
    for bound, share in {"low": middle - reach, "estimate": overturned / compared, "high": middle + reach}.items():
        OVERTURNED.labels(bound).set(share)


def _passed(trace: CoptTrace) -> str:
    return str(trace.accepted).lower()


@cache
def _warn_of_budget() -> None:
    logger.warning(
        "A draft stood without passing its gate, as its request's max_tokens left no room to think: that takes the "
        'length of the draft and up to 64 tokens. From now on only copt:drafts_total{verdict="budget"} counts these.'
    )
