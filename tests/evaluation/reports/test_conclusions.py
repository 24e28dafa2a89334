"""Conclusions and plots, on made-up runs whose right conclusion is known."""

import json
import shlex
from xml.etree import ElementTree

import numpy as np
import pytest

import hf_copt
from hf_copt.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:The grader could")
DRAFT, THOUGHT = 20, 200  # tokens


def attempt(tokens, correct, **more):
    seconds = dict.fromkeys(("seconds", "reply_seconds", "first_token_seconds"), tokens / 100)
    return {"text": "", "tokens": tokens, "correct": bool(correct), "completed": True, **seconds, **more}


def wrong_every(step, count, start=0):
    return np.arange(count) % step != start


def make_run(folder, drafts, scores=None, always=None, never=None, budget=None, in_force=(), edit=None, **settings):
    """Each of `drafts`, `always`, `never` and `budget` says which replies are right. The gate is perfect by default."""
    count = len(drafts)
    scores = np.where(drafts, 0.1, 0.9) + np.arange(count) / count / 10 if scores is None else scores
    rivals = {"never": (15, never), "budget 50": (70, budget)}
    rivals = {key: rival for key, rival in rivals.items() if rival[1] is not None}
    rows = []
    for at in range(count):
        draft, right = attempt(DRAFT, drafts[at]), always is None or always[at]
        attempts = {"draft": draft, "always": attempt(THOUGHT, right), "copt": attempt(DRAFT + THOUGHT, right)}
        attempts |= {key: attempt(tokens, grades[at]) for key, (tokens, grades) in rivals.items()}
        row = {"format_version": 3, "index": at, "messages": [{"role": "user", "content": "?"}], "answer": "1"}
        row |= {"gate": "logprob", "scores": {"logprob": float(scores[at])}, "verdict": "score", "attempts": attempts}
        rows.append(row | {"always_accepted": False, "draft_tokens": DRAFT, "skip_tokens": 0})
        if edit:
            edit(rows[-1])
    fixed = {"model": "maker/<model>", "weights": None, "dtype": "auto", "template_args": {}, "data": "", "seed": 0}
    fixed |= {"prompts": count, "standard": "answers", "grader": "exact", "answer_regex": None, "tau_r": [None]}
    fixed |= {"methods": [*(key.split()[0] for key in rivals), "always", "copt"], "copt": {}, "generation": {}}
    run = {
        "format_version": 3,
        "source": "made up",
        "settings": fixed | {"thinking_budgets": [50] * (budget is not None)} | settings,
        "in_force": {"tau_a": 0.5, "show_draft": "never", "options": {}} | dict(in_force),
        "graded_by": {"judge": None},
    }
    (folder / "run.json").write_text(json.dumps(run))
    (folder / "results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return hf_copt.evaluate(None, None, folder)


def calibration_of(summary, folder):
    """The file that the summary's command writes, which must say what the summary does."""
    conclusion = summary["conclusion"]
    assert main(shlex.split(conclusion["command"])[1:]) == 0
    calibration = json.loads((folder / "calibration.json").read_text())
    assert (calibration["conclusion"], calibration["findings"]) == (conclusion["headline"], conclusion["findings"])
    return calibration


ALL, MOST, HALF = np.ones(300, bool), wrong_every(4, 300), wrong_every(2, 300)


@pytest.mark.parametrize(
    ("run", "method", "words"),
    [
        ({"drafts": MOST, "never": MOST, "budget": MOST}, "copt", "CopT pays here"),
        ({"drafts": MOST, "never": ALL, "budget": ALL}, "never", "Use thinking off here"),
        ({"drafts": ALL, "never": ALL}, "never", "Use thinking off here"),
        ({"drafts": HALF, "never": HALF, "budget": ALL}, "budget", "Use a thinking budget of 50 tokens"),
        ({"drafts": wrong_every(8, 300), "never": HALF, "budget": ALL}, "copt", "If not, use a thinking budget"),
        ({"drafts": ~ALL, "never": HALF, "budget": HALF}, "always", "CopT does not pay here"),
        # Sampling makes each wrong on other prompts.
        ({"drafts": MOST, "always": wrong_every(20, 300), "never": wrong_every(20, 300, 1)}, "never", "Use thinking"),
        # CopT spends its risk on the drafts that thinking off gets wrong too.
        (
            {"drafts": wrong_every(40, 300), "scores": ALL / 9, "never": wrong_every(40, 300)},
            "never",
            "as good as CopT",
        ),
    ],
)
def test_the_cheapest_method_that_is_as_good_is_recommended(tmp_path, capsys, run, method, words):
    summary = make_run(tmp_path, **run)
    assert words in summary["conclusion"]["headline"]
    assert calibration_of(summary, tmp_path)["recommended"]["method"] == method
    assert ("Use it as --preset" in capsys.readouterr().out) == (method == "copt")


@pytest.mark.parametrize("count", [8, 40])
def test_too_few_prompts_do_not_make_thinking_off_as_good(tmp_path, count):
    conclusion = make_run(tmp_path, ALL[:count], never=ALL[:count])["conclusion"]
    assert conclusion["headline"].startswith("Too few prompts to choose: thinking off")
    assert conclusion["recommended"]["method"] != "never"


def test_a_small_sure_loss_is_not_as_good(tmp_path):
    summary = make_run(tmp_path, ~ALL, never=wrong_every(40, 300))
    assert summary["conclusion"]["recommended"]["method"] == "always"


def test_a_run_without_thinking_off_says_so(tmp_path):
    assert "Thinking off was not measured" in make_run(tmp_path, MOST)["conclusion"]["findings"][-1]


def test_thinking_that_ran_out_of_tokens_limits_the_conclusion(tmp_path):
    def starve(row):
        row["attempts"]["always"]["completed"] = row["attempts"]["always"]["correct"]

    findings = make_run(tmp_path, MOST, always=MOST, never=MOST, edit=starve)["conclusion"]["findings"]
    assert any("ran out of tokens on 75" in text for text in findings)


def test_a_coin_is_called_chance(tmp_path):
    summary = make_run(tmp_path, wrong_every(16, 1600), np.random.default_rng(0).random(1600))
    assert "no better than chance" in summary["conclusion"]["headline"]
    assert summary["gates"]["against_chance"] == {"copt": "chance"}
    assert any(
        "worse than a random choice" in text or "not clearly" in text for text in summary["conclusion"]["findings"]
    )
    assert make_run(tmp_path, MOST, np.arange(300) / 300, drafts_only=True)["conclusion"]["headline"].startswith(
        "No gate spots wrong drafts better than chance"
    )


def test_the_random_choice_costs_what_copt_does(tmp_path):
    summary = make_run(tmp_path, MOST)
    random, thinks = summary["random"], (THOUGHT / 4) / (THOUGHT - DRAFT)
    assert random["tokens"] == pytest.approx(DRAFT + THOUGHT / 4)
    assert random["accuracy"]["value"] == pytest.approx(0.75 + thinks / 4)
    assert random["extra_tokens"]["value"] == pytest.approx(thinks)
    assert 0.9 < random["gain_kept"]["low"] < random["gain_kept"]["value"] == 1
    assert "keeps 100% [" in (page := (tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "That is better than a random choice" in page and random["label"] in page


def test_no_share_is_given_of_a_gain_that_may_be_nothing(tmp_path):
    summary = make_run(tmp_path, MOST, always=wrong_every(4, 300, 1))
    assert summary["random"]["gain_kept"] is None
    assert any("too small or too uncertain" in text for text in summary["conclusion"]["findings"])


@pytest.mark.parametrize("asked", [{"preset": "fast"}, {"hedge": "auto"}])
def test_a_hedge_that_depends_on_the_call_is_not_counted_as_time_saved(tmp_path, asked):
    # Half of the drafts are rejected. They are slow, and only a hedge would hide that.
    def slow(row):
        row["attempts"]["draft"]["seconds"] = 1.5

    summary = make_run(tmp_path, HALF, in_force={"options": {"hedge": "auto"}}, edit=slow, copt=asked)
    calibration = calibration_of(summary, tmp_path)
    expected = calibration["expected"]
    assert expected["time_saving"]["value"] == pytest.approx(1 - expected["seconds"] / expected["always_seconds"])
    assert calibration["faster"] is False
    assert f"an estimated {-expected['time_saving']['value']:.0%} more time" in calibration["conclusion"]
    steps = 1 - expected["hedged"]["steps"]["mean"] / THOUGHT
    assert any(f"The estimate is then {steps:.0%} fewer steps" in text for text in calibration["findings"])


def test_a_hedge_in_the_file_is_paid_for_in_tokens_and_its_time_is_not_claimed(tmp_path):
    summary = make_run(tmp_path, MOST, in_force={"options": {"hedge": True}}, copt={"hedge": True})
    calibration = calibration_of(summary, tmp_path)
    expected = calibration["expected"]
    assert (calibration["hedge"], calibration["faster"]) == (True, None)
    assert expected["tokens"] == pytest.approx(DRAFT + THOUGHT - expected["accepted"] * (THOUGHT - DRAFT))
    assert f"{expected['token_saving']['value']:.0%} fewer tokens" in calibration["conclusion"]
    assert "is taken to cost no time" in calibration["conclusion"]


@pytest.mark.parametrize("asked", [{}, {"show_draft": "adaptive"}])
def test_a_draft_that_misleads_the_thinking_is_hidden_unless_it_was_asked_for(tmp_path, asked):
    def mislead(row):
        row["attempts"]["copt"]["correct"] = row["attempts"]["draft"]["correct"]

    make_run(tmp_path, MOST, in_force={"show_draft": "adaptive", "options": asked}, edit=mislead, copt=asked)
    calibration = hf_copt.calibrate(run=tmp_path, out=tmp_path / "c.json", max_risk=0.05)
    assert calibration["show_draft"] == asked.get("show_draft", "never")
    assert (calibration["expected"]["accuracy"]["value"] > 0.95) == (not asked)


def unread_thinking(step):
    def edit(row):
        if row["index"] % step == 0:
            row["attempts"]["always"].update(correct=False, unreadable=True)

    return edit


@pytest.mark.parametrize("run", [{"always": ~ALL}, {"edit": unread_thinking(2)}])
def test_broken_grades_certify_nothing(tmp_path, run):
    conclusion = make_run(tmp_path, ~ALL, never=~ALL, **run)["conclusion"]
    assert conclusion["recommended"] is None and "Nothing can be concluded" in conclusion["headline"]
    with pytest.raises(ValueError, match="cannot bound a risk"):
        hf_copt.calibrate(run=tmp_path, out=tmp_path / "c.json")


def test_an_unread_answer_after_thinking_may_have_been_right(tmp_path):
    make_run(tmp_path, wrong_every(5, 300), edit=unread_thinking(5))
    calibration = hf_copt.calibrate(run=tmp_path, out=tmp_path / "c.json", max_risk=0.05)
    assert calibration["expected"]["accepted"] == pytest.approx(0.8 + calibration["risk"]["allowed"] / 300)


def test_a_gate_that_scored_only_some_drafts_is_left_out(tmp_path):
    def score(row):
        row["scores"] |= {"kappa": 0.5} if row["index"] < 100 else {}

    assert list(make_run(tmp_path, MOST, edit=score)["gates"]["auc"]) == ["copt"]


@pytest.mark.parametrize(
    ("options", "steps"), [({}, DRAFT + THOUGHT / 4), ({"hedge": True}, (3 * DRAFT + THOUGHT) / 4)]
)
def test_the_plot_shows_accuracy_against_the_steps_waited(tmp_path, options, steps):
    make_run(tmp_path, MOST, never=HALF, in_force={"options": options})
    picture = ElementTree.parse(tmp_path / "plot.svg").getroot()
    texts = "\n".join(picture.itertext())
    for text in ("<model>, 300 prompts", f"100.0% at {steps:.1f}", "never think: 50.0% at 15.0", "random choice"):
        assert text in texts
    assert "prefers-color-scheme: dark" in texts and ("hedged" in texts) == bool(options)


def test_a_finished_run_takes_no_options_that_would_change_it(tmp_path):
    make_run(tmp_path, MOST)
    with pytest.raises(ValueError, match="--grader cannot change a finished run"):
        hf_copt.evaluate(None, None, tmp_path, grader="math")
    for model, out in (("model", tmp_path), (None, tmp_path / "new")):
        with pytest.raises(ValueError, match="both --model and --data"):
            hf_copt.evaluate(model, None, out)
