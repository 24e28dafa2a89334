"""What `/metrics` gains."""

from prometheus_client import Counter, Gauge, Histogram

from hf_copt.core.trace import CoptTrace

# The gates' scores lie between 0 and about 3. A negative `kappa_a` is in the first bucket.
SCORE_BUCKETS = (0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.5, 2, 3)

DRAFTS = Counter("copt:drafts", "Drafts that got a verdict.", ["accepted", "verdict"])
SCORES = Histogram("copt:score", "Drafts' scores; higher is more doubt.", ["gate"], buckets=SCORE_BUCKETS)
TOKENS = Counter("copt:tokens", "Tokens spent, by what they were for.", ["phase"])
REPLIES = Counter("copt:replies", "Choices that ended, by the trace's finish reason.", ["finish_reason"])
WAITING = Gauge("copt:waiting", "Choices that wait for room in the worker extension.", multiprocess_mode="livesum")


def tokens_by_phase(trace: CoptTrace) -> dict[str, int]:
    """They add up to `total_tokens`. A draft that stands is the answer."""
    rejected = 0 if trace.accepted else trace.draft_tokens
    # A rejected draft that stands in for the answer was paid for once.
    answer = min(trace.answer_tokens, trace.total_tokens - (0 if trace.accepted else trace.draft_steps))
    text = {"rejected_draft": rejected, "thinking": trace.thinking_tokens, "answer": answer}
    return text | {"markers": max(0, trace.total_tokens - sum(text.values()))}


def record(trace: CoptTrace) -> None:
    REPLIES.labels(trace.finish_reason).inc()
    if trace.verdict not in ("no_draft", "interrupted"):
        DRAFTS.labels(str(trace.accepted).lower(), trace.verdict).inc()
    for gate, score in trace.scores.items():
        if abs(score) < float("inf"):  # a NaN would spoil the histogram's sum for good
            SCORES.labels(gate).observe(score)
    for phase, count in tokens_by_phase(trace).items():
        TOKENS.labels(phase).inc(count)
