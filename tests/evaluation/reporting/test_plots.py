import numpy as np
import pytest

from hf_copt.evaluation.reporting.plots import BINS, score_plot, score_scale

RNG = np.random.default_rng(0)
SCORES = {
    "orders of magnitude": 10 ** RNG.normal(-3, 1.2, 500),
    "both signs": 10 ** RNG.normal(-4, 1.2, 500) * RNG.choice([-1, 1, 1], 500),
    "even": RNG.uniform(0.3, 2, 500),
}


@pytest.mark.parametrize("kind", SCORES)
def test_no_bar_of_a_histogram_holds_a_quarter_of_the_drafts(kind):
    place, ticks, labels = score_scale(SCORES[kind])
    assert np.histogram(place(SCORES[kind]), BINS, (ticks[0], ticks[-1]))[0].max() < 125
    assert bool(labels) == (kind != "even")


@pytest.mark.parametrize("scores", [[0.0], [0.5, 0.5], [1e-300, 1e300, np.nan, -np.inf]])
def test_odd_scores_are_drawn(scores):
    assert "nan" not in score_plot(np.array(scores), np.ones(len(scores), bool), "Score")
