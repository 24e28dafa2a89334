"""Options, their order of precedence, and input that is refused before decoding."""

import copy
import json
import pickle
import sys

import pytest
import torch
from scripted import Recorder
from testbed import EASY, HARD, MODELS, OPTIONS, encode, load, run
from tiny_models import build
from transformers import AutoModelForCausalLM, GenerationConfig, T5Config, T5ForConditionalGeneration

import hf_copt
from hf_copt import CoptConfig, CoptTrace, ThinkingFormat
from hf_copt.core.config import resolve_config

INF = float("inf")


def test_defaults_and_presets():
    assert (CoptConfig().tau_a, CoptConfig().tau_r, CoptConfig().draft_max_new_tokens) == (0.6, 0.4, 1024)
    agent = CoptConfig(preset="agent", tau_r=0.2)
    assert (agent.tau_a, agent.tau_r, agent.draft_max_new_tokens) == (1.5, 0.2, 512)


def test_later_places_win_and_a_preset_ranks_just_below_its_own_place():
    stored = {"tau_a": 9.0, "max_thinking_tokens": 5, "draft_max_new_tokens": 7}
    config = resolve_config(stored, CoptConfig(tau_r=0.1), {"preset": "aime", "min_answer_tokens": 3})
    assert (config.tau_a, config.tau_r, config.max_thinking_tokens, config.draft_max_new_tokens) == (1.0, 0.3, 5, 7)
    assert resolve_config(stored, CoptConfig(tau_r=0.1)).tau_a == 9.0
    assert resolve_config(stored, CoptConfig(tau_a=0.6)).tau_a == 0.6


def test_a_config_is_stored_as_strict_json():
    config = CoptConfig(tau_a=-INF, thinking_format=ThinkingFormat(open_marker="<a>", close_marker="</a>"))
    assert CoptConfig(**json.loads(json.dumps(config.to_dict(), allow_nan=False))) == config
    assert pickle.loads(pickle.dumps(config)) == copy.deepcopy(config) == config


@pytest.mark.parametrize("as_object", [False, True])
def test_stored_options_take_effect_and_the_call_overrides_them(tmp_path, as_object):
    _, tokenizer = load("qwen3")
    model = AutoModelForCausalLM.from_pretrained(MODELS / "qwen3")
    stored = CoptConfig(tau_a=-INF) if as_object else {"tau_a": -INF}
    model.generation_config = GenerationConfig(copt_config=stored, eos_token_id=145, max_new_tokens=99)
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)

    def accepted(**options):
        inputs = encode(tokenizer, [EASY])
        return (
            model.generate(**inputs, custom_generate="copt", return_dict_in_generate=True, **options).traces[0].accepted
        )

    assert not accepted()
    assert accepted(preset="gsm8k")
    assert accepted(copt_config=CoptConfig(tau_a=INF))
    assert not accepted(copt_config={"tau_a": INF}, tau_a=-1)


def test_the_callable_loses_no_argument():
    model, tokenizer = load("qwen3")
    inputs, streamer = encode(tokenizer, [HARD]), Recorder()
    options = OPTIONS | {"stop_strings": " is", "tokenizer": tokenizer}
    named = model.generate(**inputs, custom_generate="copt", **options)
    assert torch.equal(model.generate(**inputs, custom_generate=hf_copt.copt, streamer=streamer, **options), named)
    assert torch.equal(streamer.tokens(), named)
    assert torch.equal(hf_copt.copt(model, inputs["input_ids"], **options), named)


def test_other_names_still_go_to_transformers(tmp_path):
    model, tokenizer = load("qwen3")
    with pytest.raises(OSError, match="custom_generate"):
        model.generate(**encode(tokenizer, [EASY]), custom_generate=str(tmp_path))


def test_a_model_folder_that_is_named_like_a_strategy_loads_as_ever(tmp_path, monkeypatch):
    load("qwen3")[0].save_pretrained(tmp_path / "copt")
    monkeypatch.chdir(tmp_path)
    assert "generate" not in vars(AutoModelForCausalLM.from_pretrained("copt", trust_remote_code=True))


def test_a_trace_prints_and_survives_json():
    output = run("qwen3", [HARD])
    (trace,) = output.traces
    assert CoptTrace.from_dict(json.loads(trace.to_json())) == trace
    assert "the answer is 37." in str(trace)
    assert pickle.loads(pickle.dumps(output)).traces == [trace]
    assert list(output.keys()) == ["sequences"]
    with pytest.raises(ValueError, match="upgrade hf-copt"):
        CoptTrace.from_dict(trace.to_dict() | {"format_version": 99})


EMPTY = torch.zeros(1, 0, dtype=torch.long)
LONG = torch.ones(1, 9000, dtype=torch.long)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tau_A": 1}, "Did you mean `tau_a`"),
        ({"max_think_tokens": 1}, "Did you mean `max_thinking_tokens`"),
        ({"generation_config": GenerationConfig(tau_A=1)}, "Did you mean `tau_a`"),
        ({"wibble": 1}, "wibble"),
        ({"copt_config": {"taua": 1}}, "Did you mean 'tau_a'"),
        ({"copt_config": 3}, "config object or a dict"),
        ({"tau_a": float("nan")}, "`tau_a` must be a number"),
        ({"tau_r": "high"}, "`tau_r` must be a number"),
        ({"draft_max_new_tokens": -1}, "at least 0"),
        ({"ensure_answer": "no"}, "True or False"),
        ({"task_type": "maths"}, "Did you mean 'math'"),
        ({"preset": "gsm8"}, "Did you mean 'gsm8k'"),
        ({"thinking_format": "qwen"}, "Did you mean 'qwen3'"),
        ({"restart_think_text": ""}, "`restart_think_text` is ''"),
        ({"end_of_thinking_text": "Voilà"}, "unknown to the tokenizer.*`end_of_thinking_text`"),
        ({"input_ids": EMPTY, "attention_mask": EMPTY}, "prompt is empty"),
        ({"input_ids": LONG[:, :3], "attention_mask": 0 * LONG[:, :3]}, "prompt is empty"),
        ({"input_ids": LONG, "attention_mask": LONG}, "9000 tokens.*8192 positions"),
        ({"input_ids": None, "inputs_embeds": torch.zeros(1, 3, 64)}, "`inputs_embeds` without `input_ids`"),
        ({"num_beams": 2}, "`num_beams`"),
        ({"assistant_model": object()}, "`assistant_model`"),
        ({"guidance_scale": 2.0}, "`guidance_scale`"),
        ({"gate": "logprobs"}, "Did you mean 'logprob'"),
        ({"gate": "self_check"}, "cannot spell the self-check"),
        ({"self_check_text": "sum"}, "no effect on this gate"),
        ({"gate": "mixed", "self_check_answers": "Yes"}, "Give two words"),
        ({"record_gates": ["kapa"]}, "Did you mean 'kappa'"),
        ({"output_hidden_states": True}, "`output_hidden_states`"),
        ({"cache_implementation": "paged"}, "paged"),
        ({"synced_gpus": True}, "process group"),
        ({"stop_strings": [""]}, "`stop_strings`"),
        ({"on_event": []}, "`on_event` must be callable"),
        ({"window_size": 5}, "applies to a document"),
        ({"repetition_penalty": 0.0}, "penalty"),
    ],
)
def test_bad_input_is_refused_before_any_pass_and_harms_nothing(options, message):
    model, tokenizer = load("qwen3")
    inputs, streamer, passes = encode(tokenizer, [EASY]), Recorder(), []
    before = model.generate(**inputs, max_new_tokens=3), model.config.to_dict(), model.generation_config.to_dict()
    with (
        model.register_forward_pre_hook(lambda *_: passes.append(1)),
        pytest.raises((ValueError, TypeError), match=message),
    ):
        model.generate(**{**inputs, "max_new_tokens": 40, **options}, custom_generate="copt", streamer=streamer)
    assert (passes, streamer.ends) == ([], 1)
    assert torch.equal(model.generate(**inputs, max_new_tokens=3), before[0])
    assert (model.config.to_dict(), model.generation_config.to_dict()) == before[1:]


def test_an_encoder_decoder_model_is_refused():
    model = T5ForConditionalGeneration(T5Config(vocab_size=9, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=1))
    with pytest.raises(ValueError, match="encoder-decoder"):
        model.generate(LONG[:, :3], custom_generate="copt")


@pytest.mark.parametrize("saved", [False, True])
def test_a_model_without_a_tokenizer_asks_for_one(tmp_path, saved):
    model = build("qwen2")
    if saved:
        model.save_pretrained(tmp_path)
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tokenizer=tokenizer"):
        model.generate(LONG[:, :3], custom_generate="copt", max_new_tokens=3)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_row_ends_with_a_warning_at_the_models_last_position(cache):
    _, tokenizer = load("qwen3")
    model, inputs = build("gpt2", max_position_embeddings=40), encode(tokenizer, [EASY, HARD])
    options = {"eos_token_id": 999, "tokenizer": tokenizer, "return_dict_in_generate": True, "max_new_tokens": 99}
    with pytest.warns(UserWarning, match="40 positions"):
        traces = model.generate(**inputs, custom_generate="copt", cache_implementation=cache, **options).traces
    assert [trace.total_tokens for trace in traces] == (40 - inputs["attention_mask"].sum(1)).tolist()
    assert {trace.finish_reason for trace in traces} == {"token_limit"}


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "not a JSON file"), ("[]", "no `tau_a`"), ('{"tau_a": 1, "format_version": 9}', "Upgrade hf-copt")],
)
def test_a_preset_file_that_is_no_calibration_is_refused(tmp_path, content, message):
    (tmp_path / "preset.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        CoptConfig(preset=tmp_path / "preset.json")


def test_under_transformers_serve_a_call_names_no_file(tmp_path, monkeypatch):
    (tmp_path / "private.json").write_text('{"tau_a": "a private value"}')
    monkeypatch.setitem(sys.modules, "transformers.cli", sys)
    for name in ("private.json", "missing.json"):
        named = {"preset": str(tmp_path / name)}
        for options in (named, {"copt_config": named}, {"generation_config": GenerationConfig(**named)}):
            with pytest.raises(ValueError, match="A request can only name a built-in `preset`"):
                run("qwen3", [EASY], **options)
    assert run("qwen3", [EASY], preset="gsm8k").traces[0].accepted
