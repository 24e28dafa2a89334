"""A calibration that is used with another model or other sampling."""

import copy
import json
import warnings

import pytest
from testbed import EASY, encode, load, sums
from transformers import pipeline

import hf_copt
from hf_copt.core import calibrated


def calibrate(out, **options):
    model, tokenizer = load("qwen3")
    questions = [question for question, _ in sums(6)]
    options = {"tokenizer": tokenizer, "think_share": 0.5, "max_new_tokens": 80, "progress": False, **options}
    hf_copt.calibrate(model, questions, out, **options)
    return out


@pytest.fixture(scope="module")
def greedy(tmp_path_factory):
    return calibrate(tmp_path_factory.mktemp("greedy") / "greedy.json")


@pytest.fixture
def said(monkeypatch):
    """A function that gives the warnings about calibrations so far."""
    monkeypatch.setattr(calibrated, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(each.message) for each in caught if "The calibration was" in str(each.message)]


def generate(name="qwen3", model=None, **options):
    shared, tokenizer = load(name)
    (model or shared).generate(**encode(tokenizer, [EASY]), custom_generate="copt", **{"max_new_tokens": 80} | options)


def test_its_own_use_is_silent_and_so_is_another_threshold(greedy, said, tmp_path):
    generate(preset=greedy)
    generate(preset=calibrate(tmp_path / "warm.json", temperature=0.7), do_sample=True, temperature=0.7)
    generate("qwen2", preset=greedy, tau_a=1.0)
    generate("qwen2", copt_config=hf_copt.CoptConfig(preset=greedy), gate="entropy")
    assert said() == []


def test_less_room_is_warned_of_and_more_only_if_the_budget_ran_out(greedy, said, tmp_path):
    generate(preset=greedy, max_new_tokens=100)
    assert said() == []
    generate(preset=greedy, max_new_tokens=79)
    generate(preset=calibrate(tmp_path / "tight.json", max_new_tokens=45), max_new_tokens=100)
    assert [message.split(". ")[0] for message in said()] == [
        f"The calibration was made with max_new_tokens={made}, but is used with max_new_tokens={used}"
        for made, used in ((80, 79), (45, 100))
    ]


def test_a_pipeline_samples_and_is_told_once(greedy, said):
    model, tokenizer = copy.deepcopy(load("qwen3"))
    pipe = pipeline("text-generation", model=model, tokenizer=tokenizer)
    for _ in range(2):
        pipe([{"role": "user", "content": EASY}], custom_generate="copt", preset=str(greedy), max_new_tokens=80)
    assert len(said()) == 1
    assert "made with do_sample=False, but is used with do_sample=True" in said()[0]


def test_ask_is_told_of_another_model_even_by_a_file_of_format_1(greedy, said, tmp_path):
    (old := tmp_path / "old.json").write_text(json.dumps({"tau_a": 0.1, "settings": {"model": "gpt_oss"}}))
    for preset in (greedy, old):
        hf_copt.ask(EASY, load("qwen2")[0], preset=preset, max_new_tokens=80)
    assert [message.split(". ")[0] for message in said()] == [
        f"The calibration was made with {name!r}, but is used with 'qwen2'" for name in ("qwen3", "gpt_oss")
    ]


def test_one_that_is_stored_with_a_model_checks_only_the_sampling(greedy, said):
    model = copy.deepcopy(load("qwen2")[0])
    model.generation_config.copt_config = hf_copt.CoptConfig(preset=greedy).to_dict()
    generate("qwen2", model)
    assert said() == []
    generate("qwen2", model, repetition_penalty=1.1)
    assert "repetition_penalty=1.1" in said()[0]
