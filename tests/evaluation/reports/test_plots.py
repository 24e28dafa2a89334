import re

import numpy as np
import pytest

from hf_copt.evaluation.reports.plots import BINS, RIGHT, score_plot

RNG = np.random.default_rng(0)
SCORES = {
    "orders of magnitude": 10 ** RNG.normal(-3, 1.2, 500),
    "both signs": 10 ** RNG.normal(-4, 1.2, 500) * RNG.choice([-1, 1, 1], 500),
    "even": RNG.uniform(0.3, 2, 500),
}


@pytest.mark.parametrize("kind", SCORES)
def test_drafts_are_spread_evenly_over_a_histogram(kind):
    tops = re.findall(rf'V([\d.]+)h[^>]*fill="{RIGHT}"', score_plot(SCORES[kind], np.ones(500, bool), "Score"))
    assert len(tops) == BINS
    assert np.ptp([float(top) for top in tops]) < 5  # pixels


@pytest.mark.parametrize("scores", [[0.0], [0.5, 0.5], [1e-300, 1e300, np.nan, -np.inf]])
def test_odd_scores_are_drawn(scores):
    assert "nan" not in score_plot(np.array(scores), np.ones(len(scores), bool), "Score")
