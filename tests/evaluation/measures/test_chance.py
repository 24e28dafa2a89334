"""How often the comparisons with chance and between methods err, on seeded draws whose truth is known."""

from types import SimpleNamespace

import numpy as np
import pytest

from hf_copt.evaluation.calibration.recommending import MAX_MARGIN, standing
from hf_copt.evaluation.measures.chance import random_choice, rate_gates
from hf_copt.evaluation.measures.outcomes import WAITS, Outcomes
from hf_copt.evaluation.measures.statistics import paired_difference

TRIALS = 400


def outcomes(correct, tokens=1.0):
    yes = np.ones(len(correct), bool)
    costs = dict.fromkeys(("tokens", "seconds", *WAITS), tokens * yes)
    return Outcomes(correct=correct, completed=yes, unreadable=~yes, **costs)


@pytest.mark.parametrize(("count", "catches"), [(60, 0.9), (60, 0.5), (400, 0.97), (400, 0.2)])
def test_the_intervals_of_the_two_shares_hold_the_truth(count, catches):
    # A quarter of the drafts are wrong. The gate catches a share of those, and a fifth of the others.
    rng, held = np.random.default_rng(0), []
    gain, kept = 0.25 * 0.8 - 0.75 * 0.03, 0.25 * 0.8 * catches - 0.75 * 0.03 * 0.2
    truth = {"gain_kept": kept / gain, "extra_tokens": (0.25 * catches + 0.75 * 0.2) * 220 / 200}
    for _ in range(TRIALS):
        draft, thought = rng.random(count) > 0.25, rng.exponential(220, count)
        always = rng.random(count) < np.where(draft, 0.97, 0.8)
        thinks = rng.random(count) < np.where(draft, 0.2, catches)
        copt = outcomes(np.where(thinks, always, draft), 20 + thinks * thought)
        found = random_choice(copt, outcomes(draft, 20.0), outcomes(always, thought))
        held.append([not found[key] or found[key]["low"] <= true <= found[key]["high"] for key, true in truth.items()])
    assert np.mean(held, 0).min() > 0.92


@pytest.mark.parametrize("count", [20, 200])
def test_the_best_of_five_coins_is_seldom_called_better_than_chance(count):
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(TRIALS):
        scores = dict(zip("abcde", rng.random((5, count)), strict=True))
        drafts = SimpleNamespace(draft=outcomes(rng.random(count) > 0.3), scores=scores)
        verdicts.append(list(rate_gates(drafts, scores)["against_chance"].values()))
    assert np.mean([("better" in each) for each in verdicts]) < 0.05
    assert (np.mean(np.array(verdicts) == "chance") > 0.9) == (count == 200)


@pytest.mark.parametrize("count", [10, 30, 60, 100, 300])
def test_a_method_that_is_worse_by_the_margin_is_seldom_called_as_good(count):
    rng = np.random.default_rng(0)
    draws = rng.random((TRIALS, count))
    found = [standing(paired_difference(each > MAX_MARGIN + 0.02, each < 0.98), MAX_MARGIN) for each in draws]
    worse = [standing(paired_difference(each > MAX_MARGIN, each >= 0), MAX_MARGIN) for each in draws]
    assert max(found.count("as good"), worse.count("as good")) / TRIALS < 0.06
