"""Choose `tau_a` under a finite-sample bound on the share of prompts whose accepted draft is overturned.

That share can only grow with `tau_a`. Let `t` be the lowest threshold whose true risk is over the limit. A threshold
at or above `t` is certified only if `t` itself shows few enough overturned drafts, which the binomial test makes
unlikely. So all certified thresholds are safe at once, and any of them may be picked, by any rule, with no correction
for the number tried. This is the argument of risk-controlling prediction sets (Bates et al., arXiv 2101.02703).

Gates are not ordered in that way. Each is given an equal part of the chance of error, so that all their bounds hold
at once, and the gate too may be picked by any rule.
"""

import math

import numpy as np

from hf_copt.evaluation.reporting.statistics import Flags, Numbers


def shared_confidence(confidence: float, gates: int) -> float:
    return 1 - (1 - confidence) / gates


def cheapest_threshold(scores: Numbers, overturned: Flags, savings: Numbers, allowed: int) -> float:
    """The lowest threshold that saves the most, among those that accept at most `allowed` overturned drafts.

    Args:
        scores, overturned, savings: For each draft that a threshold decides: its score, whether thinking overturns
            it, and the tokens saved if it is accepted.
    """
    values, groups = np.unique(scores, return_inverse=True)
    certified = np.cumsum(np.bincount(groups, overturned)) <= allowed
    best = int(np.argmax([0.0, *np.cumsum(np.bincount(groups, savings))[certified]]))
    return threshold_between(values, best)


def share_threshold(scores: Numbers, rejections: int) -> float:
    """The threshold that comes nearest to rejecting so many of the `scores`. Equal scores cannot be parted."""
    values, counts = np.unique(scores, return_counts=True)
    rejected = len(scores) - np.cumsum([0, *counts])
    return threshold_between(values, int(np.argmin(abs(rejected - rejections))))


def threshold_between(values: Numbers, count: int) -> float:
    """A threshold that accepts the first `count` of the sorted, distinct `values`."""
    if count == 0:
        return -math.inf
    accepted = float(values[count - 1])
    rejected = float(values[count]) if count < len(values) else accepted + max(abs(accepted), 1e-3) / 10
    # A short number in the gap is easy to read, and a score's rounding error does not carry it across.
    middle, margin = (accepted + rejected) / 2, (rejected - accepted) / 4
    short = (float(f"{middle:.{digits}g}") for digits in range(1, 18))
    return next((value for value in short if accepted + margin <= value < rejected - margin), accepted)
