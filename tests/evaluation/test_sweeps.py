"""What a run puts together from one draft and one thought equals real calls of `generate`, under greedy decoding."""

import json
import math
import re
import shutil
from functools import cache, partial

import numpy as np
import pytest
import scripted
import torch
from evaluations import copt, table_of
from testbed import encode, load
from tiny_models import build

import hf_copt
from hf_copt.backends import on_transformers
from hf_copt.core.formats.families import FORMATS, PLAIN
from hf_copt.engine.replies import generate_replies
from hf_copt.evaluation.runs.store import RunFolder

# For each question, about how long its draft, its thought and its answer are. Some run into the budget.
LENGTHS = [
    (5, 30, 4),
    (25, 400, 20),
    (36, 400, 30),
    (50, 400, 70),
    (20, 160, 9),
    (90, 120, 9),
    (8, 400, 25),
    (40, 90, 3),
]
QUESTIONS = [f"Question {number}?" for number in range(len(LENGTHS))]
pytestmark = pytest.mark.filterwarnings("ignore:(A draft would|A prompt has closed|The grader could)")
WORDS = {"question": "Now", "yes": "y", "no": "n", "wrap_up": "So."}
SETTINGS = {"gate": "logprob", "max_new_tokens": 200, "early_exit_text": WORDS}


@pytest.fixture(autouse=True, scope="module")
def short_intervals():
    """These drafts and thoughts are short, so they are checked sooner. The model is seldom unsure."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hf_copt.core.rows.draft.GIVE_UP_FROM", 8)
        patch.setattr("hf_copt.core.rows.draft.GIVE_UP_EVERY", 8)
        patch.setattr("hf_copt.evaluation.runs.runner.EXIT_THRESHOLDS", (0.85, 0.999))
        patch.setattr(
            on_transformers,
            "generate_replies",
            lambda model, *args, **options: generate_replies(model, *args, logits_processor=model.pace, **options),
        )
        yield


@cache
def babbler(plain=False):
    """A random model that picks letters, in paragraphs, for as long as `LENGTHS` says."""
    template = "{{ messages[0].content }}\n" if plain else load("qwen3")[1].chat_template
    tokenizer = scripted.byte_tokenizer(("\n\n",) if plain else scripted.TOKENS, template)
    fmt, letters = PLAIN if plain else FORMATS["qwen3"], tokenizer.encode("abcdefghijklmnopqrstuvwxyz")
    opener, closer, paragraph = fmt.open_marker.strip(), fmt.close_marker.strip(), tokenizer.encode("\n\n")

    def pace(ids, scores):
        allowed = torch.full_like(scores, -1e4)
        for row, text in enumerate(tokenizer.batch_decode(ids)):
            draft, thought, answer = LENGTHS[int(re.search(r"Question (\d)", text)[1])]
            _, opened, rest = text.partition("?")[2].partition(opener)
            length = draft if not opened else answer if closer in rest else thought
            written = len(re.split(rf"\?|{re.escape(opener)}|{re.escape(closer)}", text)[-1])
            ending = [tokenizer.eos_token_id] if written >= length else []
            allowed[row, ending or (paragraph if written % 20 == 18 else letters)] = 0
        return scores + allowed

    model = build("llama", vocab_size=len(tokenizer), num_hidden_layers=1, pad_token_id=256, eos_token_id=258)
    model.pace = [pace]
    return model, tokenizer


def is_right(reply, answer):
    return sum(map(ord, reply)) % 3 > 0


def evaluate(out, plain=False, **options):
    model, tokenizer = babbler(plain)
    rows = [{"question": question, "answer": "any"} for question in QUESTIONS]
    fixed = {"tokenizer": tokenizer, "grader": is_right, "batch_size": 4, "progress": False, "gates": []}
    summary = hf_copt.evaluate(model, rows, out, **fixed | SETTINGS | {"methods": []} | options)
    stored = [json.loads(line)["attempts"] for line in (out / "results.jsonl").read_text().splitlines()]
    return summary, table_of(out), stored


def real(plain=False, template=None, **options):
    model, tokenizer = babbler(plain)
    inputs = encode(tokenizer, QUESTIONS, **template or {})
    fixed = {"custom_generate": "copt", "tokenizer": tokenizer, "return_dict_in_generate": True}
    fixed["logits_processor"] = model.pace
    return model.generate(**inputs, **fixed | SETTINGS | options).traces


def assert_equal(outcomes, traces):
    assert list(outcomes.tokens) == [trace.total_tokens + trace.side_tokens + trace.dropped_tokens for trace in traces]
    assert list(outcomes.steps) == [trace.steps for trace in traces]
    assert list(outcomes.correct) == [is_right(trace.answer, None) for trace in traces]
    assert list(outcomes.completed) == [trace.completed for trace in traces]
    assert outcomes.accepted is None or list(outcomes.accepted) == [trace.accepted for trace in traces]


@pytest.mark.parametrize("options", [{}, {"plain": True}, {"ensure_answer": False}, {"task_type": "math"}], ids=str)
def test_long_drafts_under_a_binding_budget(tmp_path, options):
    _, table, stored = evaluate(tmp_path, **options)
    traces = real(tau_a=-math.inf, **options)
    assert_equal(copt(table, tau_a=-math.inf), traces)
    for attempts, trace in zip(stored, traces, strict=True):
        for name in ("raw_ids", "answer", "thinking", "thinking_end", "finish_reason"):
            assert attempts["copt"]["trace"][name] == getattr(trace, name)
    if not options:
        assert len({trace.draft_tokens for trace in traces if trace.thinking_end == "budget"} - set(range(17))) > 1


def test_never_thinking_is_the_templates_own_mode_where_it_has_one(tmp_path):
    _, table, _ = evaluate(tmp_path / "switch", methods=["never"])
    assert_equal(table.attempts["never"], real(template={"enable_thinking": False}))
    assert list(table.attempts["never"].tokens) != list(table.draft.tokens)
    _, table, _ = evaluate(tmp_path / "plain", plain=True, methods=["never"], draft_max_new_tokens=20)
    assert_equal(table.attempts["never"], real(plain=True, tau_a=math.inf, draft_max_new_tokens=0))


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    out = tmp_path_factory.mktemp("fast")
    options = {
        "preset": "fast",
        "early_exit": True,
        "confirm": False,
        "methods": ["budget"],
        "thinking_budgets": [50],
        "gates": ["self_check"],
    }
    return out, *evaluate(out, **options)


def median(values):
    """A threshold that parts the finite values."""
    return float(np.mean(np.quantile(values[np.isfinite(values)], [0.4, 0.6])))


def test_every_exit_threshold_comes_from_one_thought(fast, tmp_path, calls):
    _, _, table, stored = fast
    ends = set()
    for threshold in table.exits:
        traces = real(draft=False, early_exit=threshold, wrap_up=True)
        assert_equal(copt(table, draft=False, early_exit=threshold), traces)
        assert [row[f"exit {threshold}"]["trace"] for row in stored] == approximately(traces)
        ends |= {(trace.thinking_end, len(trace.readiness) > 1) for trace in traces}
    assert {("confident", False), ("confident", True), ("budget", True)} <= ends
    assert_equal(table.always, real(draft=False, wrap_up=True))
    assert_equal(table.attempts["budget 50"], real(draft=False, wrap_up=True, max_thinking_tokens=50))
    _, table, _ = evaluate(tmp_path, draft=False, early_exit=True)
    assert sum(trace.thinking_tokens > 0 for traces in calls.traces for trace in traces) == len(QUESTIONS)
    assert_equal(table.copt(table.policy), real(draft=False, early_exit=True))


def approximately(traces):
    stored = [trace.to_dict() for trace in traces]
    return [each | {"readiness": [pytest.approx(pair, abs=1e-4) for pair in each["readiness"]]} for each in stored]


@pytest.mark.parametrize("gate", ["logprob", "self_check"])
def test_a_gate_with_an_exit_and_a_running_score(fast, gate):
    _, _, table, _ = fast
    options = {"gate": gate, "tau_a": median(table.scores[gate]), "early_exit": 0.85, "give_up": median(table.peaks())}
    traces = real(wrap_up=True, **options)
    assert_equal(copt(table, hedge=None, **options), traces)
    assert {"gave_up", "score"} <= {trace.verdict for trace in traces}


@pytest.mark.parametrize("in_force", ["kappa", "self_check"])
def test_kappa_rejects_a_draft_at_its_cap_and_every_other_gate_judges_it_there(tmp_path, in_force):
    fixed = {"draft_max_new_tokens": 22, "show_draft": "never"}
    _, table, _ = evaluate(tmp_path, gate=in_force, gates=["kappa", "self_check"], **fixed)
    for gate in ("kappa", "logprob", "self_check"):
        options = {"gate": gate, "tau_a": median(table.scores[gate])}
        traces = real(**options, **fixed)
        assert_equal(copt(table, **options), traces)
        assert any(trace.accepted and trace.draft_tokens > 22 for trace in traces) == (gate != "kappa")


def test_a_model_that_can_only_think_is_measured_without_drafts(tmp_path, monkeypatch):
    for module in ("core.rows.setup", "evaluation.runs.runner"):
        monkeypatch.setattr(f"hf_copt.{module}.only_thinks", lambda vocabulary: True)
    _, table, _ = evaluate(tmp_path, preset="fast")
    traces = real(preset="fast")
    assert_equal(table.copt(table.policy), traces)
    assert {trace.verdict for trace in traces} == {"no_draft"}


@pytest.mark.parametrize("hedge", [0, 12])
def test_a_hedge_where_the_budget_does_not_bind(tmp_path, hedge):
    options = {"max_new_tokens": 600, "early_exit": 0.8}
    summary, table, _ = evaluate(tmp_path, hedge=hedge, **options)
    tau_a = median(table.scores["logprob"])
    traces = real(hedge=hedge, tau_a=tau_a, **options)
    assert_equal(copt(table, tau_a=tau_a), traces)
    assert any(trace.dropped_tokens for trace in traces) and any(trace.hedged_tokens for trace in traces)
    for entry in (entry for entry in summary["methods"] if entry["method"] == "copt"):
        assert entry["hedged"]["tokens"] >= entry["tokens"]
        assert entry["hedged"]["steps"]["mean"] <= entry["steps"]["mean"]


@pytest.fixture
def any_result(monkeypatch):
    """Gives each draft of an odd length a result, and asks for it in few tokens."""
    monkeypatch.setattr("hf_copt.core.rows.draft.short_result", lambda text: text[-1] if len(text) % 2 else None)
    monkeypatch.setattr("hf_copt.core.rows.draft.OWN_RESULT", 0.0)
    monkeypatch.setattr("hf_copt.core.formats.turns.RESULT_CUE", "=")
    monkeypatch.setattr("hf_copt.core.rows.questions.SPACING", 2)


@pytest.mark.parametrize("others", [{}, {"early_exit": 0.999, "wrap_up": True}, {"gate": "self_check"}], ids=str)
def test_confirming_equals_a_real_call(tmp_path, any_result, others):
    seen = [p for trace in real(confirm=1.0, tau_a=-math.inf, **others) for _, p in trace.confirmations]
    options = {"confirm": float(np.mean(np.quantile(seen, [0.85, 0.95]))), **others}
    _, table, stored = evaluate(tmp_path, **options)
    for tau_a in (median(table.scores[table.gate]), -math.inf):
        traces = real(tau_a=tau_a, **options)
        assert_equal(copt(table, tau_a=tau_a), traces)
    assert {trace.confirmed for trace in traces if trace.confirmations} == {True, False}
    assert [row["copt"]["trace"]["thinking_end"] for row in stored] == [trace.thinking_end for trace in traces]
    assert_equal(copt(table, tau_a=-math.inf, confirm=None), real(tau_a=-math.inf, **others))
    assert_equal(table.always, real(draft=False, wrap_up=others.get("wrap_up")))


@pytest.mark.parametrize("drafts_are_right", [True, False])
def test_the_risk_bound_counts_confirmed_drafts(tmp_path, any_result, drafts_are_right):
    evaluate(tmp_path / "run", confirm=0.0, gate="kappa")

    def regrade(row):
        for key, attempt in row["attempts"].items():
            confirmed = attempt.get("trace", {}).get("thinking_end") == "confirmed"
            attempt["correct"] = key != "draft" and (drafts_are_right or not confirmed)
        return row

    RunFolder(tmp_path / "run").rewrite(partial(map, regrade))
    calibration = hf_copt.calibrate(
        run=tmp_path / "run", out=tmp_path / "c.json", max_risk=0.2, confidence=0.5, gate="kappa"
    )
    assert calibration["risk"]["confirm_tested"] and calibration["risk"]["allowed"] == 0
    assert calibration["show_draft"] == "never"
    traces = real(preset=tmp_path / "c.json", gate=None)
    assert any(trace.confirmed for trace in traces) == drafts_are_right == ("confirm" in calibration)
    assert np.mean([trace.total_tokens + trace.side_tokens for trace in traces]) == calibration["expected"]["tokens"]


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("budget", [200, 80])
def test_judging_early_equals_a_real_call(tmp_path, plain, budget):
    options = {"plain": plain, "judge_after": 10, "max_new_tokens": budget}
    standing = real(**options, tau_a=math.inf)
    tau_a = median(np.array([trace.score or math.nan for trace in standing]))
    _, table, _ = evaluate(tmp_path, **options, tau_a=tau_a)
    assert_equal(copt(table, tau_a=tau_a), real(**options, tau_a=tau_a))
    drafts = [row["attempts"]["draft"] for row in RunFolder(tmp_path).rows()]
    pairs = [(draft, trace) for draft, trace in zip(drafts, standing, strict=True) if trace.stood]
    assert [(draft["text"], draft["completed"]) for draft, _ in pairs] == [(t.answer, t.completed) for _, t in pairs]
    assert any(trace.draft_tokens > 10 for _, trace in pairs)


def test_a_sampled_draft_goes_on_from_where_it_was_judged(tmp_path):
    evaluate(tmp_path, draft_max_new_tokens=22, do_sample=True, temperature=5.0)
    capped = [row["attempts"] for row in RunFolder(tmp_path).rows() if row.get("capped")]
    assert len(capped) == sum(draft >= 22 for draft, _, _ in LENGTHS)
    for attempts in capped:
        assert attempts["draft"]["text"].startswith(attempts["rejected draft"]["text"])
        assert attempts["draft"]["completed"] and attempts["draft"]["tokens"] > attempts["rejected draft"]["tokens"]


@pytest.mark.parametrize("right_drafts", [0, 7])
def test_a_calibration_file_gives_what_it_expects(fast, tmp_path, right_drafts):
    places = np.argsort(np.argsort(fast[2].scores["logprob"]))

    def regrade(row):
        for key, attempt in row["attempts"].items():
            attempt["correct"] = key != "draft" or bool(places[row["index"]] < right_drafts)
        return row

    run = shutil.copytree(fast[0], tmp_path / "run")
    RunFolder(run).rewrite(partial(map, regrade))
    calibration = hf_copt.calibrate(run=run, out=tmp_path / "c.json", max_risk=0.3, confidence=0.5)
    assert calibration["risk"]["exits_tested"] == [None, 0.35, 0.85, 0.999]
    assert (calibration["early_exit"], calibration.get("draft", True)) == (0.35, right_drafts > 0)
    assert "hedge" not in calibration
    traces = real(preset=tmp_path / "c.json", gate=None, early_exit_text=None)
    assert np.mean([trace.total_tokens + trace.side_tokens for trace in traces]) == calibration["expected"]["tokens"]


def test_thinking_that_sees_its_draft_cannot_be_swept(tmp_path):
    with pytest.raises(ValueError, match=r"--early-exit .* --show-draft never"):
        evaluate(tmp_path, gate="kappa", early_exit=True)
