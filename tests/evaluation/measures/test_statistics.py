import math

import numpy as np
import pytest

from hf_copt.evaluation.calibration.risk import cheapest_threshold
from hf_copt.evaluation.measures import statistics


def test_wilson_interval_of_a_textbook_case():
    estimate = statistics.proportion(np.arange(263) < 81)
    assert (estimate["low"], estimate["high"]) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_paired_intervals_cover_the_truth_and_use_the_pairing():
    rng, covered, widths = np.random.default_rng(0), np.zeros(2), []
    for _ in range(500):
        ability, length = rng.random(200), rng.exponential(50, 200)
        gain = statistics.paired_difference(ability < 0.6, ability < 0.55)
        saved = statistics.saving(length * rng.uniform(0.4, 1.0, 200), length)
        covered += (gain["low"] <= 0.05 <= gain["high"], saved["low"] <= 0.3 <= saved["high"])
        widths.append(gain["high"] - gain["low"])
    assert (covered / 500 > 0.92).all()
    assert max(widths) < 0.12  # Unpaired, it would be 0.19.


def test_auc_equals_a_count_of_pairs():
    rng = np.random.default_rng(0)
    scores, wrong = rng.integers(5, size=60).astype(float), rng.random(60) < 0.3
    pairs = [(high > low) + (high == low) / 2 for high in scores[wrong] for low in scores[~wrong]]
    assert statistics.auc(scores, wrong)["value"] == pytest.approx(np.mean(pairs))
    assert statistics.auc(scores, np.zeros(60, bool)) is None
    assert statistics.auc(np.array([0.0, 1.0]), np.array([False, True]))["low"] < 0.5


def test_the_binomial_bound_is_exact():
    assert statistics.fewest_trials(0.02, 0.95) == 149
    assert [statistics.allowed_events(count, 0.02, 0.95) for count in (148, 149, 300)] == [-1, 0, 1]
    bound = statistics.upper_bound(3, 50, 0.95)
    assert sum(math.comb(50, k) * bound**k * (1 - bound) ** (50 - k) for k in range(4)) == pytest.approx(0.05)


@pytest.mark.parametrize(("count", "limit", "power"), [(149, 0.02, 0), (300, 0.02, 1), (400, 0.05, 3), (1000, 0.1, 1)])
def test_calibrated_risk_exceeds_its_bound_in_at_most_5_percent_of_trials(count, limit, power):
    # A draft with the uniform score s is overturned with chance 0.6 s^power, so the true risk is known in closed form.
    rng, risks = np.random.default_rng(1), []
    allowed = statistics.allowed_events(count, limit, 0.95)
    for _ in range(2000):
        scores = rng.random(count)
        tau_a = cheapest_threshold(scores, rng.random(count) < 0.6 * scores**power, rng.normal(30, 20, count), allowed)
        risks.append(0.6 * np.clip(tau_a, 0, 1) ** (power + 1) / (power + 1))
    assert np.mean(np.array(risks) > limit) <= 0.05
    assert np.mean(risks) > limit / 10  # Rejecting every draft would be safe too.


def test_the_threshold_is_the_cheapest_certified_one():
    rng = np.random.default_rng(2)
    for _ in range(200):
        size = rng.integers(12)
        scores, lost, savings = rng.integers(-3, 4, size) / 7, rng.random(size) < 0.3, rng.normal(1, 3, size)
        accepted = scores <= cheapest_threshold(scores, lost, savings, 1)
        best = max(savings[scores <= at].sum() for at in (-math.inf, *scores) if lost[scores <= at].sum() <= 1)
        assert lost[accepted].sum() <= 1
        assert savings[accepted].sum() == pytest.approx(best)


def test_percentiles():
    assert statistics.percentiles(np.arange(1.0, 101)) == {"mean": 50.5, "median": 50.5, "p95": 95}
