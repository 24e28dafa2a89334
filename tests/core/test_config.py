"""Which gate and threshold are in force."""

import json
from dataclasses import FrozenInstanceError, replace

import pytest
from scripted import byte_tokenizer

from hf_copt import CoptConfig
from hf_copt.core.config import OPTIONS, resolve_config
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.gates import accepts
from hf_copt.core.in_force import config_for, options_in_force

INF, NAN = float("inf"), float("nan")


def in_force(*places, stored=(), model="HuggingFaceTB/SmolLM3-3B"):
    config = config_for(model, Vocabulary(byte_tokenizer()), places, stored, advise=False)
    return config.gate, config.tau_a, config.show_draft


@pytest.mark.parametrize(
    ("stored", "places", "expected"),
    [
        ([], [], ("kappa", 0.6, "adaptive")),
        ([], [{"gate": "entropy"}], ("entropy", 0.4, "never")),
        ([], [{"tau_a": 2}, {"gate": "entropy"}], ("entropy", 2, "never")),
        ([{"tau_a": 2}], [{"gate": "entropy"}], ("entropy", 0.4, "never")),
        ([{"tau_a": 2}], [{"gate": "kappa"}], ("kappa", 2, "adaptive")),
        ([{"gate": "entropy"}], [{"tau_a": 2}], ("entropy", 2, "never")),
        ([{"gate": "entropy", "tau_a": 2}], [{"preset": "aime"}], ("kappa", 1, "adaptive")),
        ([], [{"preset": "aime", "gate": "entropy"}], ("entropy", 0.4, "never")),
        ([{"tau_a": 2}], [{"preset": "auto"}], ("mixed", 0.1, "never")),
        ([{"preset": "auto"}], [{"tau_a": 0.9}], ("mixed", 0.9, "never")),
        ([{"preset": "auto"}], [{"preset": "aime"}], ("kappa", 1, "adaptive")),
        ([{"preset": "auto", "tau_a": 2}], [{"gate": "entropy"}], ("entropy", 0.4, "never")),
        ([{"gate": "entropy"}], [CoptConfig(preset="aime")], ("kappa", 1, "adaptive")),
        ([], [replace(CoptConfig(preset="auto"), max_thinking_tokens=9)], ("mixed", 0.1, "never")),
        ([], [CoptConfig(preset="auto", gate="entropy")], ("entropy", 0.4, "never")),
    ],
)
def test_a_threshold_never_passes_to_another_gate(stored, places, expected):
    assert in_force(*places, stored=stored) == expected


def test_a_stored_question_goes_with_its_gate():
    stored = [{"gate": "self_check", "self_check_text": "Sure?"}]
    texts = [
        config_for("", Vocabulary(byte_tokenizer()), [{"gate": gate}], stored).self_check_text
        for gate in ("mixed", "logprob")
    ]
    assert texts == ["Sure?", None]


@pytest.mark.parametrize(
    ("model", "gate"),
    [
        ("Qwen/Qwen3-8B", "kappa"),
        ("Qwen/Qwen3-8B-FP8", "kappa"),
        ("cache/models--Qwen--Qwen3-8B/snapshots/0123abc", "kappa"),
        ("models\\qwen3-8b\\", "kappa"),
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", "mixed"),
        ("Qwen/Qwen3-8B-Base", "mixed"),
    ],
)
def test_auto_knows_a_model_by_its_name(model, gate):
    assert in_force({"preset": "auto"}, model=model)[0] == gate


def test_a_calibration_of_a_function_needs_that_function(tmp_path):
    path = tmp_path / "calibration.json"
    path.write_text(json.dumps({"format_version": 2, "gate": "function", "tau_a": 7}))
    assert CoptConfig(preset=path, gate=len).tau_a == 7
    with pytest.raises(ValueError, match="Pass that function"):
        CoptConfig(preset=path)


@pytest.mark.parametrize(
    ("score", "threshold", "stands"),
    [(1, 1, True), (2, 1, False), (None, -INF, True), (NAN, 1e9, False), (NAN, INF, True), (-1e9, -INF, False)],
)
def test_accepts(score, threshold, stands):
    assert accepts(score, threshold) is stands


def calibration(folder, asked, **options):
    """A file whose run was asked for these options."""
    data = {"format_version": 3, "gate": "logprob", "tau_a": 0.1, "settings": {"model": "m", "copt": asked}}
    (path := folder / "calibration.json").write_text(json.dumps(data | options))
    return path


@pytest.mark.parametrize(
    ("asked", "savings"),
    [
        ({"preset": "fast"}, ("auto", True)),
        ({"preset": "fast", "hedge": False, "auto_lookup": False}, (False, False)),
        ({"hedge": "auto"}, ("auto", None)),
        ({"preset": "auto"}, (None, None)),
    ],
)
def test_a_calibration_keeps_the_savings_of_its_run(tmp_path, asked, savings):
    config = resolve_config(json.loads(json.dumps(CoptConfig(preset=calibration(tmp_path, asked)).to_dict())))
    assert (config.hedge, config.auto_lookup) == savings


@pytest.mark.parametrize("earlier", [{"preset": "fast"}, {"early_exit": 0.1, "give_up": 0.2, "hedge": "auto"}])
def test_stored_options_cannot_undo_a_calibrations_bound(tmp_path, earlier):
    stored, vocabulary = [earlier | {"max_thinking_tokens": 9}], Vocabulary(byte_tokenizer())
    config = options_in_force("m", vocabulary, [{"preset": calibration(tmp_path, {})}], stored)
    assert (config.tau_a, config.early_exit, config.give_up, config.draft_max_new_tokens) == (0.1, None, None, 1024)
    assert (config.hedge, config.max_thinking_tokens) == ("auto", 9)


def test_a_change_is_checked_and_options_in_force_take_none():
    config = CoptConfig()
    config.gate = "entropy"
    with pytest.raises(ValueError, match="`tau_r` must be a number"):
        config.tau_r = "high"
    resolved = resolve_config(config)
    assert (resolved.gate, resolved.tau_a) == ("entropy", 0.4)
    with pytest.raises(FrozenInstanceError):
        resolved.tau_a = 1.0


@pytest.mark.parametrize("option", OPTIONS.values(), ids=OPTIONS)
def test_an_option_has_help_in_sentences_and_refuses_a_wrong_value_by_name(option):
    assert option.help[0].isupper() and option.help.endswith(".")
    with pytest.raises((TypeError, ValueError), match=f"`{option.name}`"):
        CoptConfig(**{option.name: object()})


@pytest.mark.parametrize(
    ("options", "draft"),
    [({}, False), ({"preset": "fast"}, False), ({"draft": True}, True), ({"tau_a": INF}, None)],
)
def test_a_model_that_can_only_think_is_told_by_its_template(options, draft):
    def drafts(name, tail):
        template = "{{ messages[0].content }}<|im_start|>assistant\n" + tail
        return options_in_force(name, Vocabulary(byte_tokenizer(template=template)), [options], advise=False).draft

    assert drafts("renamed", "<think>") is draft
    assert drafts("DeepSeek-R1-Distill-Qwen-7B", "") is options.get("draft")
