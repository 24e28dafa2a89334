"""Confidence intervals, the AUC, and the exact binomial bound behind calibration."""

import math
from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

Z_95 = 1.959964

Flags = NDArray[np.bool_]
Numbers = NDArray[np.float64]


class Estimate(TypedDict):
    """A value and its 95% confidence interval."""

    value: float
    low: float
    high: float


def _around(value: float, centre: float, variance: float, lowest: float, highest: float) -> Estimate:
    half = Z_95 * math.sqrt(variance)
    low, high = max(lowest, centre - half), min(highest, centre + half)
    return {"value": value, "low": min(low, value), "high": max(high, value)}


def proportion(flags: Flags | Numbers) -> Estimate:
    """The share of true flags, or the mean of chances, with Wilson's interval."""
    count, share = len(flags), float(flags.mean())
    scale = 1 + Z_95**2 / count
    variance = (share * (1 - share) / count + Z_95**2 / (4 * count**2)) / scale**2
    return _around(share, (share + Z_95**2 / (2 * count)) / scale, variance, 0.0, 1.0)


def paired_difference(flags: Flags, baseline: Flags) -> Estimate:
    """The difference of two shares over the same rows, with Bonett and Price's interval.

    It adds one row to each kind of disagreement, so two methods that happen to agree do not get a width of zero.
    """
    count = len(flags)
    gained, lost = int((flags & ~baseline).sum()), int((~flags & baseline).sum())
    up, down = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    return _around((gained - lost) / count, up - down, (up + down - (up - down) ** 2) / (count + 2), -1.0, 1.0)


def saving(costs: Numbers, baseline: Numbers) -> Estimate:
    """`1 - sum(costs) / sum(baseline)` over the same rows, with the delta method's interval."""
    ratio = float(costs.sum() / baseline.sum())
    spread = float(np.square(costs - ratio * baseline).sum()) / max(1, len(costs) - 1)
    return _around(1 - ratio, 1 - ratio, spread / len(costs) / float(baseline.mean()) ** 2, -math.inf, 1.0)


def ratio(parts: Numbers, wholes: Numbers, padding: Sequence[tuple[float, float]] = ()) -> Estimate | None:
    """`sum(parts) / sum(wholes)` over the same rows, with Fieller's interval. `None` if the whole may not be positive.

    Args:
        padding: More rows, which sum to zero. They keep the interval open where a few rows all have the same ratio.
    """
    rows = np.vstack([np.column_stack([parts, wholes]), *padding])
    sums = rows.sum(0)
    # The interval holds each r at which sum(part - r * whole) is within chance of 0: a quadratic in r.
    (constant, linear), (_, square) = np.outer(sums, sums) - Z_95**2 * rows.T @ rows
    if sums[1] <= 0 or square <= 0:
        return None
    half = math.sqrt(max(0.0, linear**2 - square * constant))
    value = float(sums[0] / sums[1])
    low, high = float((linear - half) / square), float((linear + half) / square)
    return {"value": value, "low": min(low, value), "high": max(high, value)}


def percentiles(values: Numbers) -> dict[str, float] | None:
    """The mean, the median and the 95th percentile, or `None` if any value is unknown."""
    if np.isnan(values).any():
        return None
    highest = np.quantile(values, 0.95, method="inverted_cdf")
    return {"mean": float(values.mean()), "median": float(np.median(values)), "p95": float(highest)}


def quantiles(values: Numbers, levels: Sequence[float]) -> list[float]:
    """The distinct ones among the finite `values` that lie at these `levels`, in order."""
    known = values[np.isfinite(values)]
    return sorted({float(value) for value in np.quantile(known, levels, method="lower")}) if len(known) else []


def auc(scores: Numbers, positive: Flags) -> Estimate | None:
    """The chance that a positive row scores above a negative one, ties counting half. `None` without both kinds.

    The interval is Hanley and McNeil's.
    """
    others = np.sort(scores[~positive])
    positives, negatives = int(positive.sum()), len(others)
    if not positives or not negatives:
        return None
    below = np.searchsorted(others, scores[positive], "left") + np.searchsorted(others, scores[positive], "right")
    area = float(below.sum()) / (2 * positives * negatives)
    # The variance vanishes at 0 and 1, which a handful of rows reaches by luck: take it a little nearer to chance.
    fewer = min(positives, negatives)
    near = (area * fewer + 0.5) / (fewer + 1)
    variance = (
        near * (1 - near)
        + (positives - 1) * (near / (2 - near) - near**2)
        + (negatives - 1) * (2 * near**2 / (1 + near) - near**2)
    )
    return _around(area, area, variance / (positives * negatives), 0.0, 1.0)


def _binomial_cdf(count: int, rate: float) -> Iterator[float]:
    """`P(X <= 0), P(X <= 1), ...` for `X ~ Binomial(count, rate)`."""
    total = 0.0
    for events in range(count + 1):
        ways = math.lgamma(count + 1) - math.lgamma(events + 1) - math.lgamma(count - events + 1)
        total += math.exp(ways + events * math.log(rate) + (count - events) * math.log1p(-rate))
        yield total


def allowed_events(count: int, rate: float, confidence: float) -> int:
    """The most events in `count` trials that still show a true rate of at most `rate`; -1 if even none do not."""
    return next((events for events, chance in enumerate(_binomial_cdf(count, rate)) if chance > 1 - confidence)) - 1


def upper_bound(events: int, count: int, confidence: float) -> float:
    """Clopper and Pearson's one-sided upper bound on a rate."""
    low, high = events / count, 1.0
    while high - low > 1e-9:
        middle = (low + high) / 2
        low, high = (low, middle) if allowed_events(count, middle, confidence) >= events else (middle, high)
    return high


def fewest_trials(rate: float, confidence: float) -> int:
    """How many trials without an event show a true rate of at most `rate`."""
    return math.ceil(math.log(1 - confidence) / math.log1p(-rate))
