"""Each gate against a computation with no cache, and how gates and thresholds are chosen."""

import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from scripted import CHATML, HARMONY, HARMONY_PROMPT, INF, byte_tokenizer, say
from scripted import model as scripted_model
from slow_reference import assert_same
from testbed import HARD, MIXED, encode, load, run, sums
from tiny_models import family

import hf_copt
from hf_copt.core import presets
from hf_copt.engine.decoding import soft_inputs

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}{# <think></think> #}"
)
HARMONY_TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}"
QUESTION = "Is your final answer correct? Reply Yes or No."
FOLLOW_UP = f"<|im_end|>\n<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
DRAFTS = ("x = 12 or so", "7", "It is a word.", "It was a cat.")


class Drafts:
    """A processor that writes these drafts, and then leaves the model alone."""

    def __init__(self, tokenizer, texts):
        self.queues = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]

    def __call__(self, ids, scores):
        for queue, row in zip(self.queues, scores, strict=True):
            if queue:
                row[queue.pop(0)] = 1e4
        return scores


def draft(model, rows, **options):
    tokenizer = byte_tokenizer(template=TEMPLATE)
    settings = {"tau_a": -INF, "thinking_format": "qwen3", "ensure_answer": False, "max_new_tokens": 24}
    return model.generate(
        **encode(tokenizer, ["?" * (1 + 3 * row) for row in rows]),
        custom_generate="copt",
        tokenizer=tokenizer,
        logits_processor=[Drafts(tokenizer, [DRAFTS[row] for row in rows])],
        return_dict_in_generate=True,
        **settings | options,
    ).traces


@torch.no_grad()
def slow_scores(model, row):
    tokenizer = byte_tokenizer(template=TEMPLATE)
    head = encode(tokenizer, ["?" * (1 + 3 * row)])["input_ids"][0].tolist() + tokenizer.encode("</think>")
    ids = tokenizer.encode(DRAFTS[row])
    logits = model(torch.tensor([head + ids + tokenizer.encode(FOLLOW_UP)]), use_cache=False).logits[0]
    steps = logits.log_softmax(-1)[len(head) - 1 :][: len(ids)]
    entropy = float(-(steps.exp() * steps).sum(1).mean())
    yes, no = (float(logits[-1].softmax(0)[tokenizer.encode(letters)].sum()) for letters in ("Yy", "Nn"))
    weighed = no * (entropy / 0.09) ** 2 if row == 0 else no
    return {
        "logprob": float(-steps[range(len(ids)), ids].mean()),
        "entropy": entropy,
        "self_check": no / (yes + no),
        "mixed": weighed / (yes + weighed),
    }


@pytest.mark.parametrize("name", ["Qwen3", "gpt-oss", "Qwen3.5", "Jamba"])
def test_each_gate_equals_a_slow_computation_and_leaves_no_mark(name):
    model = family(name, vocab_size=280, pad_token_id=256, eos_token_id=258)
    expected = [slow_scores(model, row) for row in range(4)]
    unchecked = draft(model, range(4), gate="logprob")
    for gate in expected[0]:
        traces = draft(model, range(4), gate=gate)
        assert [trace.score for trace in traces] == pytest.approx([scores[gate] for scores in expected], rel=2e-3)
        assert {(trace.gate, trace.verdict, trace.kappa_a) for trace in traces} == {(gate, "score", None)}
        assert_same(traces, unchecked)
    for row in (0, 1):
        assert draft(model, [row], gate="mixed")[0].scores == pytest.approx(expected[row], rel=2e-3)
    recorded = draft(model, range(4), record_gates=["mixed"], cache_implementation="static")
    assert_same(recorded, draft(model, range(4)))
    assert recorded[0].scores == pytest.approx(expected[0] | {"kappa": recorded[0].kappa_a}, rel=2e-3)


@pytest.mark.parametrize(
    ("fmt", "prompt", "tokens", "template", "expected"),
    [
        ("plain", CHATML, (), TEMPLATE, "<|im_end|>\n<|im_start|>user\nOk?<|im_end|>\n<|im_start|>assistant\nAnswer:"),
        ("plain", "Q\n", (), None, "\n\nOk?\nAnswer:"),
        ("qwen3_5", CHATML, (), TEMPLATE + "{{ '<think>\\n' }}", "assistant\n<think>\n\n</think>\n\n"),
        (
            "gpt_oss",
            HARMONY_PROMPT,
            HARMONY,
            HARMONY_TEMPLATE + "<|start|>assistant",
            "<|end|><|start|>user<|message|>Ok?<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_the_self_check_is_a_turn_of_each_format_and_can_be_reworded(fmt, prompt, tokens, template, expected):
    tokenizer, fed = byte_tokenizer(tokens, template), []
    options = {"gate": "self_check", "self_check_text": "Ok?", "thinking_format": fmt, "reject": False}
    with scripted_model().get_input_embeddings().register_forward_hook(lambda _, args, out: fed.append(args[0][0])):
        scores = [
            say({"draft": "a"}, prompt=prompt, tokenizer=tokenizer, self_check_answers=answers, **options).trace.score
            for answers in (("Ja", "Nein"), ("Nein", "Ja"))
        ]
    assert tokenizer.decode(fed[-1]).endswith(expected)
    assert sum(scores) == pytest.approx(1) and scores[0] != scores[1]


def test_a_function_decides_for_each_row():
    seen = []

    def gate(draft):
        seen.append(draft)
        return draft.text != "ok"

    out = say({"draft": "ok"}, {"draft": "\n\nx", "thinking": "hm</think>", "answer": "y"}, gate=gate, tau_a=None)
    assert [(t.gate, t.score, t.accepted, t.answer) for t in out.traces] == [
        ("function", 0.0, True, "ok"),
        ("function", 1.0, False, "y"),
    ]
    assert [(d.row, byte_tokenizer().decode(d.token_ids)) for d in seen] == [(0, "ok"), (1, "\n\nx")]
    assert sum(seen[0].logprobs) / 2 == pytest.approx(out.trace.draft_logprob)
    assert not say({"draft": "ok"}, gate=lambda draft: math.nan, tau_a=1e9).trace.accepted
    with pytest.raises(TypeError, match="must return a number"):
        say({"draft": "ok"}, gate=lambda draft: None)


def test_other_gates_keep_no_soft_embeddings_unless_the_draft_may_be_shown(monkeypatch):
    shown = run("qwen3", [HARD], gate="entropy", tau_a=-1.0, show_draft="adaptive").traces[0]
    assert shown.kappa_r == pytest.approx(run("qwen3", [HARD], tau_a=-1.0).traces[0].kappa_r, abs=1e-5)
    removed = run("qwen3", MIXED, tau_a=-1.0, show_draft="never").traces
    monkeypatch.delattr(soft_inputs.SoftEmbedder, "__init__")
    assert [t.raw_ids for t in run("qwen3", MIXED, gate="entropy", tau_a=-1.0).traces] == [t.raw_ids for t in removed]


def test_auto_advises_once_on_a_model_that_it_does_not_know(monkeypatch):
    monkeypatch.setattr(presets, "_noticed", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gates = [run("qwen3", [HARD], preset="auto", tau_a=None).traces[0].gate for _ in range(2)]
    assert gates == ["logprob"] * 2  # its words cannot spell the self-check
    assert ["hf-copt calibrate" in str(warning.message) for warning in caught] == [True]


def test_a_share_holds_across_calls_and_threads(record_property):
    model, tokenizer = load("qwen3")
    questions, share = [question for question, _ in sums(400, seed=5)], hf_copt.ThinkShare(0.3)
    options = {"copt_config": hf_copt.CoptConfig(gate="entropy", tau_a=share), "max_thinking_tokens": 0}
    options |= {"custom_generate": "copt", "max_new_tokens": 160, "return_dict_in_generate": True}

    def rejected(first):
        out = model.generate(**encode(tokenizer, questions[first : first + 50]), **options)
        return sum(not trace.accepted for trace in out.traces)

    with ThreadPoolExecutor(2) as pool:
        thought = sum(pool.map(rejected, range(0, 400, 50)))
    record_property("thought", thought)
    assert 100 <= thought <= 140
