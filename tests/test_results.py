"""The scripts behind docs/results.md run, and the stored run is that of today's "fast"."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import eight_bit
import pytest
import results
import results_tables
import stopwatch
import torch
from testbed import MODELS, sums
from transformers import AutoTokenizer, SmolLM3Config, SmolLM3ForCausalLM
from update_docs import STORED_RUN

import hf_copt
from hf_copt.core.presets import FAST_OPTIONS, known_preset
from hf_copt.core.rows.questions import CONFIRM_THRESHOLD
from hf_copt.evaluation.runs.store import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:`past_key_values` is deprecated")
MODEL = str(MODELS / "qwen3")
FLAGS = Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else []
kernels = pytest.mark.skipif(
    not ({"avx512_vnni", "avx512_bf16"} <= set(FLAGS) and shutil.which("gcc")), reason="needs gcc and AVX-512"
)


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Two rows of each task. IFEval's real checkers download a file, so those here pass a row by its key."""
    monkeypatch.setattr(results, "PROMPTS", 2)
    checkers = SimpleNamespace(
        InputExample=SimpleNamespace,
        test_instruction_following_strict=lambda example, reply: SimpleNamespace(follow_all_instructions=example.key),
    )
    monkeypatch.setitem(sys.modules, "lm_eval.tasks.ifeval.utils", checkers)
    ((question, _),) = sums(1)
    choices = [{"label": "1", "text": "3"}, {"label": "2", "text": "4"}]
    rows = {
        "GSM8K": {"question": question, "answer": "So\n#### 1,200"},
        "StrategyQA": {"question": question, "answer": False},
        "CRUXEval": {"code": "def f(x): return [x]", "input": "'a'", "output": "['a']"},
        "ARC-Challenge": {"question": {"stem": question, "choices": choices}, "answerKey": "2"},
        "IFEval": {"key": 1, "prompt": question, "instruction_id_list": [], "kwargs": []},
    }
    for task, (name, first, *_) in results.TASKS.items():
        (tmp_path / name).write_text("\n" * first + f"{json.dumps(rows[task])}\n" * 2)
    return tmp_path


def test_the_stored_run_has_the_settings_of_the_script_and_of_fast(tmp_path):
    shutil.unpack_archive(STORED_RUN, tmp_path, filter="data")
    run = RunFolder(tmp_path).description()
    settings, in_force = run["settings"], run["in_force"]
    stored = settings | settings["copt"] | settings["generation"] | run["hardware"]
    asked = {name: value for name, value in results.SETTINGS.items() if name not in ("methods", "group_by")}
    assert {name: stored[name] for name in asked} == asked
    assert settings["prompts"] == results.PROMPTS * len(results.TASKS)
    fast = FAST_OPTIONS | known_preset(results.MODEL) | {"max_thinking_tokens": asked["max_thinking_tokens"]}
    del fast["auto_lookup"]  # It changes no reply, and is not recorded.
    assert (in_force["options"], in_force["confirm"]) == (fast, CONFIRM_THRESHOLD)


@pytest.mark.parametrize(
    ("task", "right", "wrong"),
    [
        (0, "So it is \\boxed{1200}.", "1,200 less 10 is \\boxed{1190}."),
        (1, "Yes, it may seem so.\n\nAnswer: No", "No doubt.\n\nAnswer: Yes"),
        (2, "It is wrapped.\n\nAnswer: ['a']", "It is not ['a'].\n\nAnswer: 'a'"),
        (3, "A is too small.\n\nAnswer: B", "B is too large.\n\nAnswer: A"),
    ],
)
def test_each_task_is_graded_by_its_last_line(data, task, right, wrong):
    row = results.prompts(data)[task]
    assert [results.grade(reply, row["answer"], row) for reply in (right, wrong)] == [True, False]


def test_a_file_that_is_too_short_is_refused(data):
    (data / "cruxeval.jsonl").write_text("{}\n")
    with pytest.raises(ValueError, match="has 1 rows, and CRUXEval takes rows 400 to 401"):
        results.prompts(data)


def test_the_run_resumes_and_its_tables_agree_with_the_summary_of_eval(data, monkeypatch):
    small = {"max_new_tokens": 50, "thinking_budgets": [4], "progress": False}
    monkeypatch.setattr(results, "SETTINGS", results.SETTINGS | small)
    results.run(MODEL, False, results.prompts(data), run := data / "run")
    monkeypatch.delattr(hf_copt.engine.replies, "Call")  # nothing more may be generated
    results.run(MODEL, False, results.prompts(data), run)
    summary = json.loads((run / "summary.json").read_bytes())
    (row,) = (row for row in summary["methods"] if row["method"] == "copt" and row["tau_a"] == 0.15)
    fast = results_tables.methods(run)['`preset="fast"`']
    assert (fast.correct.mean(), fast.tokens.mean()) == pytest.approx((row["accuracy"]["value"], row["tokens"]))
    assert fast.steps.mean() == pytest.approx(row["hedged"]["steps"]["mean"])
    assert "| IFEval | Always think | 2 of 2 |" in results_tables.tasks(run)
    assert "| IFEval: instructions kept | as often as always thinking | 2 against 2 | yes |" in results_tables.targets(
        run
    )


def test_the_stopwatch_runs_both_sides_and_resumes(data, monkeypatch):
    monkeypatch.setattr(stopwatch, "MAX_NEW_TOKENS", 150)
    model, tokenizer, out = results.load(MODEL, False), AutoTokenizer.from_pretrained(MODEL), data / "stopwatch.jsonl"
    rows = [{"question": question, "answer": str(total), "task": "GSM8K"} for question, total in sums(3)]
    stopwatch.compare(model, tokenizer, rows[:2], out)
    begun = out.read_text()
    stopwatch.compare(model, tokenizer, rows, out)
    lines = [json.loads(line) for line in out.read_text().splitlines()]
    assert out.read_text().startswith(begun) and [line["index"] for line in lines] == [0, 1, 2]
    assert sum(line["stock"]["tokens"] for line in lines) > sum(line["fast"]["tokens"] for line in lines)
    assert "| Stock `generate` | 3 of 3 |" in results_tables.stopwatch(data)


def error(result, exact):
    return float((result.float() - exact).norm() / exact.norm())


@kernels
@pytest.mark.parametrize("tokens", [1, 7, 23, 101])
def test_an_eight_bit_layer_is_close_to_the_exact_one(tokens):
    torch.manual_seed(tokens)
    weight, gate, hidden = (torch.randn(rows, 512).div(5).bfloat16() for rows in (96, 96, tokens))
    hidden[:, 3] *= 30  # Real activations have such outliers.
    plain, gating = (hidden.float() @ each.float().T for each in (weight, gate))
    assert error(eight_bit.Int8Linear(weight)(hidden), plain) < 0.025
    assert error(eight_bit.Int8Linear(weight, gate)(hidden), plain * torch.nn.functional.silu(gating)) < 0.04


@kernels
def test_a_converted_model_is_close_to_the_original_with_padding_and_a_cache():
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = SmolLM3Config(vocab_size=64, num_hidden_layers=2, pad_token_id=0, initializer_range=0.04, **sizes)
    model, ids = SmolLM3ForCausalLM(config).bfloat16().eval(), torch.randint(64, (2, 12))
    mask = torch.arange(12) >= torch.tensor([[0], [5]])
    with torch.no_grad():
        exact = model(ids, mask).logits[:, -1].float()
        eight_bit.convert(model)
        cache = model(ids[:, :-1], mask[:, :-1], use_cache=True).past_key_values
        assert error(model(ids[:, -1:], mask, past_key_values=cache).logits[:, -1], exact) < 0.1
        assert error(model(ids).logits[1, -1], exact[1]) > 0.3  # so the mask was obeyed


def test_another_model_is_not_converted():
    with pytest.raises(ValueError, match="Leave out --eight-bit"):
        results.load(MODEL, True)
