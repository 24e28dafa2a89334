"""Choose CopT's options under a finite-sample bound on the share of prompts whose answer is lost.

An answer is lost if its draft is accepted or confirmed, and overturned, or if an early exit changes it. What thinking
would lose counts even where the draft stands.
So that share can only grow with `tau_a`, and no cap or `give_up` can raise it.

Let `t` be the lowest threshold whose true risk is over the limit. A threshold at or above `t` is certified only if `t`
itself shows few enough losses, which the binomial test makes unlikely. So all certified thresholds are safe at once,
and any of them may be picked, by any rule, with no correction for the number tried. This is the argument of
risk-controlling prediction sets (Bates et al., arXiv 2101.02703).

Gates, exit thresholds and `confirm` are not ordered in that way. Each mix of them is given an equal part of the chance
of error, so that all their bounds hold at once, and the mix too may be picked by any rule.
"""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from hf_copt.evaluation.measures.outcomes import Table
from hf_copt.evaluation.measures.statistics import Flags, Numbers, quantiles
from hf_copt.evaluation.runs.policy import Policy

# Limits on a draft are tried just above these quantiles of the drafts that stand.
LIMIT_QUANTILES = (1.0, 0.98, 0.95, 0.9, 0.8)


def shared_confidence(confidence: float, tests: int) -> float:
    return 1 - (1 - confidence) / tests


def lost(table: Table, policy: Policy) -> Flags:
    """The prompts that count against the bound."""
    accepted = table.accepted(policy.gate, policy.tau_a)
    return table.lost_in_thinking(policy) | (accepted & table.overturned())


def costs(table: Table, policy: Policy, cost: str) -> Numbers:
    """Each prompt's `"tokens"` or `"seconds"`."""
    values: Numbers = getattr(table.copt(policy), cost)
    return values


def cheapest_policy(table: Table, strictest: Policy, allowed: int, cost: str, fixed: Collection[str]) -> Policy:
    """`strictest`, which rejects every draft that it can, made as cheap as `allowed` losses let it be.

    `fixed` are the options that must stay as they are.
    """
    if not strictest.draft:
        return strictest
    gate, certain = strictest.gate, lost(table, strictest)
    judged, loses = table.ranked(gate), table.overturned() & ~certain
    savings = costs(table, strictest, cost) - costs(table, replace(strictest, tau_a=math.inf), cost)
    tau_a = cheapest_threshold(table.scores[gate][judged], loses[judged], savings[judged], allowed - int(certain.sum()))
    policy = replace(strictest, tau_a=tau_a)

    def cheapest(*others: Policy) -> Policy:
        return min((policy, *others), key=lambda each: costs(table, each, cost).sum())

    if table.hides_draft(policy) and not np.isnan(table.lengths).any():
        passed = table.accepted(gate, tau_a) & judged
        # Any other gate would judge a draft at the new cap, by a score that the run does not have.
        if gate == "kappa" and "draft_max_new_tokens" not in fixed:
            # A cap above every draft that there was room to reject might find no room to think.
            longest = table.lengths[~table.always_accepted].max(initial=0)
            caps = [int(length) + 1 for length in quantiles(table.lengths[passed], LIMIT_QUANTILES) if length < longest]
            policy = cheapest(*(replace(policy, draft_max_new_tokens=cap) for cap in reversed(caps)))
        if "give_up" not in fixed:
            peaks = table.peaks()
            values = np.unique(peaks[np.isfinite(peaks)])
            counts = np.searchsorted(values, quantiles(peaks[passed], LIMIT_QUANTILES), "right")
            policy = cheapest(*(replace(policy, give_up=threshold_between(values, count)) for count in counts[::-1]))
    if policy.early_exit is not None and "draft" not in fixed:
        policy = cheapest(Policy(gate=gate, draft=False, early_exit=policy.early_exit))
    return policy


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
