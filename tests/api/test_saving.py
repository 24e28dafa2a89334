"""Options in a generation config, through `save_pretrained` and `from_pretrained`."""

import json
from dataclasses import asdict

import pytest
from transformers import GenerationConfig

from hf_copt import CoptConfig, ParallelCompConfig, ThinkingFormat

MARKERS = ThinkingFormat(open_marker="<a>", close_marker="</a>")
FILE = "generation_config.json"


def saved(folder, **options):
    """The file of a config that transformers has derived from a model's."""
    config = GenerationConfig(_from_model_config=True, eos_token_id=1)
    vars(config).update(options)
    config.save_pretrained(folder)
    assert config._from_model_config and vars(config).items() >= options.items()
    return json.loads((folder / FILE).read_text())


@pytest.mark.parametrize(
    ("name", "value", "stored"),
    [
        ("copt_config", {"gate": "logprob"}, {"gate": "logprob"}),
        ("copt_config", CoptConfig(preset="fast"), {"preset": "fast"}),
        ("copt_config", {"thinking_format": MARKERS}, {"thinking_format": asdict(MARKERS)}),
        ("parallel_comp_config", ParallelCompConfig(window_size=4), {"window_size": 4}),
        ("tau_a", 0.2, 0.2),
        ("thinking_format", MARKERS, asdict(MARKERS)),
        ("preset", "another library's", "another library's"),
    ],
)
def test_options_are_saved_so_that_transformers_alone_loads_them(tmp_path, name, value, stored):
    assert getattr(GenerationConfig(**saved(tmp_path, **{name: value})), name) == json.loads(json.dumps(stored))


def test_a_calibration_is_saved_as_its_values(tmp_path):
    (path := tmp_path / "calibration.json").write_text('{"gate": "logprob", "tau_a": 0.25}')
    assert saved(tmp_path, copt_config={"preset": path})["copt_config"] == {"gate": "logprob", "tau_a": 0.25}


def test_options_that_were_written_into_a_marked_file_are_loaded(tmp_path):
    settings = saved(tmp_path)
    assert settings["_from_model_config"]
    (tmp_path / FILE).write_text(json.dumps(settings | {"copt_config": {"tau_a": 2}}))
    assert GenerationConfig.from_pretrained(tmp_path).copt_config == {"tau_a": 2}
