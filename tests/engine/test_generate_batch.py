"""transformers' continuous batching runs CopT or refuses it."""

import shutil
import subprocess
import sys

import pytest
from testbed import EASY, MIXED, MODELS, OPTIONS, encode, load, run
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.requests import GenerationOutput

import hf_copt

WITHOUT_THE_PACKAGE = """
import sys
sys.modules["hf_copt"] = None
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
(output,) = model.generate_batch([eval(sys.argv[2])], max_new_tokens=160).values()
print(output.generated_tokens)
model.init_continuous_batching()
"""


def prompts(questions, name="qwen3"):
    return [encode(load(name)[1], [question])["input_ids"][0].tolist() for question in questions]


def test_it_gives_the_replies_of_generate_as_transformers_results(name):
    model, inputs = load(name)[0], prompts(MIXED, name)
    slots = ContinuousBatchingConfig(max_requests_per_batch=2)
    results = model.generate_batch(inputs, continuous_batching_config=slots, custom_generate="copt", **OPTIONS)
    assert list(results) == [f"req_{number}" for number in range(len(MIXED))]
    assert all(type(result) is GenerationOutput and result.is_finished() for result in results.values())
    assert [result.generated_tokens for result in results.values()] == run(name, MIXED)._tokens
    assert [result.prompt_ids for result in results.values()] == inputs


def test_several_sequences_are_named_as_transformers_names_them():
    settings = GenerationConfig(do_sample=True, num_return_sequences=2)
    results = load("qwen3")[0].generate_batch(prompts([EASY] * 2), settings, custom_generate="copt")
    assert list(results) == ["req_0__child#0", "req_0", "req_1__child#0", "req_1"]
    assert all(result.trace.completed for result in results.values())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"preset": "fast"}, "Pass custom_generate='copt'"),
        ({"custom_generate": "parallel_comp"}, "takes only 'copt'"),
        ({"custom_generate": "copt", "record_timestamps": True}, "record_timestamps"),
        (
            {"custom_generate": "copt", "continuous_batching_config": ContinuousBatchingConfig(num_blocks=4)},
            "num_blocks",
        ),
    ],
)
def test_nothing_is_ignored(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        load("qwen3")[0].generate_batch(prompts([EASY]), **arguments)


def test_a_model_without_copt_keeps_transformers_manager():
    small = ContinuousBatchingConfig(num_blocks=2, max_batch_tokens=32)
    model = type(load("qwen3")[0]).from_pretrained(MODELS / "qwen3")
    (output,) = model.generate_batch(prompts([EASY]), continuous_batching_config=small, max_new_tokens=5).values()
    assert len(output.generated_tokens) == 5 and not hasattr(output, "trace")


def test_an_attached_recipe_runs_in_generate_batch_and_refuses_the_manager(tmp_path):
    folder = shutil.copytree(MODELS / "qwen3", tmp_path / "model")
    hf_copt.attach_recipe(folder, tau_a=OPTIONS["tau_a"])
    command = [sys.executable, "-c", WITHOUT_THE_PACKAGE, str(folder), str(prompts([EASY])[0])]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.strip() == str(run("qwen3", [EASY])._tokens[0]), done.stderr
    assert "This model has CopT attached" in done.stderr
