"""`ThinkShare` on streams of scores."""

import copy
import random

import pytest
from transformers import GenerationConfig

from hf_copt import CoptConfig, ThinkShare
from hf_copt.core.gates import accepts
from hf_copt.core.share import RECENT_SCORES


def verdicts(share, scores):
    """Whether each thinks. `None` is a draft that is rejected with no score."""
    for score in scores:
        thinks = score is None or not accepts(score, share._threshold("gate", score))
        share._count(thinks)
        yield thinks


STREAMS = {
    "steady": lambda rng, step: rng.gauss(0, 1),
    "drifting": lambda rng, step: rng.gauss(step / 300, 1),
    "jumping": lambda rng, step: rng.gauss(20 * (step // 500 % 2), 1),
    "two values": lambda rng, step: float(rng.random() < 0.1),
    "some capped": lambda rng, step: None if rng.random() < 0.2 else rng.random(),
}


@pytest.mark.parametrize("stream", STREAMS)
def test_every_thousand_rows_think_as_often_as_asked(stream):
    rng, share = random.Random(0), ThinkShare(0.3)
    thought = list(verdicts(share, [STREAMS[stream](rng, step) for step in range(3000)]))
    assert all(250 <= sum(thought[first : first + 1000]) <= 350 for first in range(0, 3000, 1000))
    assert sum(map(len, share._recent.values())) == RECENT_SCORES


def test_it_is_the_most_doubtful_that_think():
    rng = random.Random(0)
    scores = [rng.random() for _ in range(2000)]
    thought = list(verdicts(ThinkShare(0.3), scores))
    assert sum(thinks == (score > 0.7) for thinks, score in zip(thought, scores, strict=True)) > 0.93 * len(scores)


def test_a_copied_config_shares_the_history():
    share = ThinkShare(0.3)
    assert copy.deepcopy({"tau_a": share})["tau_a"] is share


@pytest.mark.parametrize("share", [0, 1, 30, "0.3", True, float("nan")])
def test_a_share_lies_between_0_and_1(share):
    with pytest.raises(ValueError, match="between 0 and 1"):
        ThinkShare(share)


@pytest.mark.parametrize("options", [{"tau_a": ThinkShare(0.3)}, {"gate": len}], ids=["share", "function"])
def test_saving_what_no_file_can_hold_names_the_remedy_and_keeps_the_file(options, tmp_path):
    GenerationConfig(copt_config=CoptConfig(tau_a=0.5)).save_pretrained(tmp_path)
    for stored in (options, {"copt_config": options}, {"copt_config": CoptConfig(**options)}):
        with pytest.raises(ValueError, match="ThinkShare cannot be stored in a file"):
            GenerationConfig(**stored).save_pretrained(tmp_path)
    assert GenerationConfig.from_pretrained(tmp_path).copt_config == {"tau_a": 0.5}
