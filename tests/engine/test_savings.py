"""What the ways to save time do to the model's passes. test_combinations.py checks that they change no reply."""

import math

import pytest
import torch
from scripted import CHATML, byte_tokenizer
from testbed import EASY, EXIT_TEXT, HARD, NAMES, encode, load, run, sums
from tiny_models import build
from torch.overrides import TorchFunctionMode

from hf_copt.core.formats.turns import encode_early_exit
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.rows import draft
from hf_copt.engine.call import speed
from hf_copt.engine.model.cpu_kernels import WIDENED_BFLOAT16

THINK = {"gate": "logprob", "tau_a": -math.inf}


@pytest.mark.parametrize("name", NAMES)
def test_a_side_pass_equals_a_fresh_pass_over_the_thought_and_the_question(name):
    model, tokenizer = load(name)
    trace = run(name, [EASY, HARD], **THINK, hedge=2, early_exit=math.inf, early_exit_text=EXIT_TEXT).traces[1]
    check = encode_early_exit(Vocabulary(tokenizer), EXIT_TEXT).check
    thought = trace.raw_ids[trace.draft_steps :]
    opener = len(tokenizer.encode("<|channel|>analysis<|message|>")) if name == "gpt_oss" else int(name == "qwen3")
    assert len(trace.readiness) > 2
    for length, ready in trace.readiness:
        ids = [*encode(tokenizer, [HARD])["input_ids"][0].tolist(), *thought[: opener + length], *check.tokens]
        logits = model(torch.tensor([ids])).logits[0, -1].detach()
        yes, no = (logits[list(answer)].logsumexp(0) for answer in (check.yes, check.no))
        assert ready == pytest.approx(float(torch.sigmoid(yes - no)), abs=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_a_confirmation_equals_a_fresh_pass_over_the_thought_and_the_result(name, toy_confirm):
    model, tokenizer = load(name)
    trace = run(name, [EASY, HARD], **THINK, hedge=True, confirm=1.0, early_exit_text=EXIT_TEXT).traces[1]
    prompt, thought = encode(tokenizer, [HARD])["input_ids"][0].tolist(), trace.raw_ids[trace.draft_steps :]
    opener = len(tokenizer.encode("<|channel|>analysis<|message|>")) if name == "gpt_oss" else int(name == "qwen3")
    close = "<|end|><|start|>assistant<|channel|>final<|message|>" if name == "gpt_oss" else "</think>\n\n"
    assert trace.confirmations
    for length, probability in trace.confirmations:
        ids = prompt + thought[: opener + length] + tokenizer.encode(f"{close}the answer is {trace.result}")
        before, after = model(torch.tensor([ids])).logits[0, -2:].detach().softmax(-1)
        assert probability == pytest.approx(float(before[ids[-1]] * after[tokenizer.encode(".,")].sum()), rel=1e-2)


def test_a_hedge_saves_the_passes_of_a_rejected_draft():
    plain, hedged = (run("qwen3", [HARD], **THINK, hedge=hedge) for hedge in (False, True))
    assert plain._passes - hedged._passes == plain.traces[0].draft_steps == hedged.traces[0].hedged_tokens


def test_a_draft_may_stand_in_the_step_of_its_hedge_s_side_pass():
    questions = [question for question, _ in sums(20, seed=3)]
    options = {"gate": "logprob", "tau_a": 0.01, "early_exit": 0.0, "early_exit_text": EXIT_TEXT}
    plain, hedged = (run("qwen3", questions, **options, hedge=hedge) for hedge in (False, 4))
    assert torch.equal(plain.sequences, hedged.sequences)


@pytest.mark.parametrize(("rows", "hedges"), [(1, True), (3, True), (4, False)])
def test_fast_hedges_only_a_small_batch(rows, hedges):
    assert bool(run("qwen3", [HARD] * rows, preset="fast", **THINK).traces[0].hedged_tokens) == hedges


@pytest.mark.parametrize(("method", "hedged"), [(None, []), (WIDENED_BFLOAT16, [1])])
def test_fast_counts_on_less_without_the_kernel_and_where_the_dtype_is_emulated(monkeypatch, method, hedged):
    monkeypatch.setattr(speed, "streaming_method", lambda dtype: method)
    hedges = {rows: run("qwen3", [HARD] * rows, preset="fast", **THINK).traces[0].hedged_tokens for rows in (1, 2)}
    assert [rows for rows, tokens in hedges.items() if tokens] == hedged
    assert not speed.lookup_pays(load("qwen3")[0], {}, 1)


@pytest.mark.parametrize(("options", "hedges"), [({"preset": "fast"}, False), ({"hedge": True}, True)])
def test_a_long_prompt_is_copied_for_a_hedge_only_on_request(monkeypatch, options, hedges):
    monkeypatch.setattr(speed, "SHORT_PROMPT_TOKENS", 8)
    monkeypatch.setattr(speed, "COPY_SHARE", 1000)
    assert bool(run("qwen3", [HARD], **options, **THINK).traces[0].hedged_tokens) == hedges


def test_cudnn_plans_nothing_for_the_passes_after_the_prompt_and_is_left_on():
    planned = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                planned.append(torch.backends.cuda.cudnn_sdp_enabled())
            return function(*args, **(kwargs or {}))

    with Watch():
        run("qwen3", [HARD], tau_a=-math.inf)
    assert sum(planned) == load("qwen3")[0].config.num_hidden_layers < len(planned)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("name", "looks_up"), [("qwen3", True), ("qwen3_5", False)])
def test_fast_looks_tokens_up_where_that_can_run(name, looks_up):
    options = {"preset": "fast", "draft": False}
    fast, plain = (run(name, [HARD], **options, **off) for off in ({}, {"prompt_lookup_num_tokens": None}))
    assert torch.equal(fast.sequences, plain.sequences)
    assert (fast._passes < plain._passes) == looks_up


def test_early_exit_in_words_that_the_model_lacks_is_refused():
    with pytest.raises(ValueError, match="early_exit_text"):
        run("qwen3", [EASY], early_exit=True)


def test_the_running_score_is_the_mean_of_the_draft_so_far(monkeypatch):
    monkeypatch.setattr(draft, "GIVE_UP_FROM", 2)
    monkeypatch.setattr(draft, "GIVE_UP_EVERY", 2)
    drafts = []
    trace = run("qwen3", [EASY, HARD], gate=lambda each: drafts.append(each) or 0, give_up=math.inf).traces[1]
    logprobs = next(each.logprobs for each in drafts if each.row == 1)
    means = {length: -sum(logprobs[:length]) / length for length in range(2, len(logprobs) + 1, 2)}
    assert len(means) > 1 and dict(trace.running_scores) == pytest.approx(means)
    assert run("qwen3", [HARD], gate="logprob", give_up=-1.0).traces[0].verdict == "gave_up"


@pytest.mark.parametrize("gate", ["logprob", "entropy"])
def test_tokens_that_a_constraint_forces_are_no_doubt(gate):
    tokenizer = load("qwen3")[1]
    reply = [*tokenizer.encode(" the sum of 9"), tokenizer.eos_token_id]
    width = encode(tokenizer, [EASY])["input_ids"].shape[1]
    forced = {"prefix_allowed_tokens_fn": lambda _, ids: [reply[len(ids) - width]], "record_gates": ["kappa"]}
    (trace,) = run("qwen3", [EASY], gate=gate, **forced).traces
    assert (trace.accepted, trace.score) == (True, pytest.approx(0, abs=1e-6))


@pytest.mark.parametrize("options", [{"tau_a": math.inf}, {"tau_a": -math.inf}, {"tau_a": -math.inf, "hedge": True}])
def test_only_steps_that_hide_something_have_a_mask(options):
    masked = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                masked.append((kwargs or {}).get("attn_mask") is not None)
            return function(*args, **(kwargs or {}))

    with Watch():
        (trace,) = run("qwen3", [HARD], gate="logprob", **options).traces
    # Only a rejected draft's ending token is fed under one.
    layers = load("qwen3")[0].config.num_hidden_layers
    assert sum(masked) == (layers if not trace.accepted and "hedge" not in options else 0) < len(masked)


@pytest.mark.parametrize("side", [{"record_gates": ["self_check"]}, {"early_exit": math.inf}])
def test_a_side_pass_leaves_dynamic_rotation_as_it_was(side):
    tokenizer, logits = byte_tokenizer(), []
    rope = {"rope_type": "dynamic", "factor": 16.0, "rope_theta": 100.0}
    # Every token is the one that ends a paragraph, or a draft.
    words = {"early_exit_text": {"after": "a", "question": "sure?"}, "sequence_bias": [[tokenizer.encode("a"), 50.0]]}
    inputs = tokenizer([CHATML], return_tensors="pt", return_token_type_ids=False)
    for options in ({}, side):
        model = build("llama", vocab_size=280, max_position_embeddings=24, rope_parameters=rope, eos_token_id=258)
        outputs = {"return_dict_in_generate": True, "output_logits": True, "stop_strings": ["aaaa"]}
        out = model.generate(
            **inputs,
            custom_generate="copt",
            tokenizer=tokenizer,
            max_new_tokens=60,
            **THINK | words | outputs | options,
        )
        logits.append(torch.cat(out.logits))
    assert out.traces[0].side_tokens > 0
    torch.testing.assert_close(*logits, atol=1e-6, rtol=0)
