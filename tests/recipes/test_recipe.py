"""The committed recipe and the built one give what the direct call gives."""

# ruff: noqa: F811  (a test names an imported fixture as its parameter)

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from prompt_reading import passes
from recipe_support import BUDGET, QUESTIONS, STORED, copy_model, direct_call, hub, module_cache  # noqa: F401  (fixtures)
from testbed import HARD, MIXED, MODELS, encode, load
from transformers import TextIteratorStreamer, pipeline

import hf_copt
from hf_copt.engine.compat import cache_keyword
from hf_copt.recipes.contents import REQUIREMENTS

ROOT = Path(__file__).parents[2]
COMMITTED = str(ROOT / "hub_recipes" / "copt")
OPTIONS = STORED | BUDGET


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return hf_copt.build_recipe(tmp_path_factory.mktemp("recipes") / "built-0.1")


@pytest.fixture(params=["committed", "built"])
def recipe(request, built):
    return {"custom_generate": COMMITTED if request.param == "committed" else built, "trust_remote_code": True}


def both(recipe, options, strategy="copt"):
    """The outputs of the recipe and of the direct call. `options` makes fresh arguments for each."""
    model, tokenizer = load("qwen3")
    shared = {**encode(tokenizer, MIXED[1:3]), "return_dict_in_generate": True, "max_new_tokens": 100}
    return (
        model.generate(**shared, **recipe, strategy=strategy, **options()),
        model.generate(**shared, custom_generate=strategy, **options()),
    )


def test_a_recipe_equals_the_direct_call(name, recipe):
    model, tokenizer = load(name)
    out = model.generate(**encode(tokenizer, QUESTIONS), **recipe, **OPTIONS, return_dict_in_generate=True)
    direct = direct_call(name)
    assert torch.equal(out.sequences, direct.sequences)
    assert [trace.to_json() for trace in out.traces] == [trace.to_json() for trace in direct.traces]
    assert {trace.accepted for trace in direct.traces} == {True, False}


def test_a_recipe_streams_and_runs_in_a_pipeline(recipe):
    model, tokenizer = load("qwen3")
    streamer, chat = TextIteratorStreamer(tokenizer, timeout=0), [{"role": "user", "content": HARD}]
    pipe = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu", do_sample=False)
    (record,) = pipe(chat, **recipe, **OPTIONS, streamer=streamer, return_tensors=True)
    direct = direct_call("qwen3", (HARD,)).sequences[0].tolist()
    assert record["generated_token_ids"] == direct
    assert "".join(streamer) == tokenizer.decode(direct)


@pytest.mark.parametrize(
    ("strategy", "options"), [("parallel_comp", {}), ("copt", {"tau_a": -1.0, "max_thinking_tokens": 8})]
)
def test_a_recipe_carries_both_strategies(recipe, strategy, options):
    windows = hf_copt.ParallelCompConfig(window_size=4, keep_windows=2, window_overlap=0)
    document = {"document_span": (12, 24), "parallel_comp_config": windows}
    out, direct = both(recipe, lambda: document | options, strategy)
    assert torch.equal(out.sequences, direct.sequences)
    assert repr(out.windows) == repr(direct.windows)
    assert [window.kept for window in out.windows[0]].count(False) == 1


def test_a_built_recipe_takes_the_packages_own_objects(built):
    markers = hf_copt.ThinkingFormat(open_marker="<think>", close_marker="</think>", after_close="\n\n")
    config = hf_copt.CoptConfig(tau_a=-torch.inf, max_thinking_tokens=9, thinking_format=markers)
    recipe = {"custom_generate": built, "trust_remote_code": True}

    out, direct = both(recipe, lambda: {"copt_config": config})
    assert torch.equal(out.sequences, direct.sequences)
    assert [trace.thinking_tokens for trace in out.traces] == [9, 9]

    model, _ = load("qwen3")
    out, direct = both(
        recipe, lambda: {"copt_config": config, cache_keyword(model): hf_copt.Int8Cache(model.config, 4)}
    )
    plain, _ = both(recipe, lambda: {"copt_config": config})
    assert out.traces[0].kappa_a == direct.traces[0].kappa_a != plain.traces[0].kappa_a

    guards = [hf_copt.GenerationGuard(max_seconds=1e-9) for _ in range(2)]
    unused = iter(guards)
    out, direct = both(recipe, lambda: {"stopping_criteria": [next(unused)]})
    assert torch.equal(out.sequences, direct.sequences)
    assert guards[0].reasons == guards[1].reasons == ["time_limit"] * 2


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
def test_a_built_recipe_and_the_package_share_a_prompt_cache(built, name):
    (model, tokenizer), cache = load(name), hf_copt.PromptCache()
    recipe = {"custom_generate": built, "trust_remote_code": True}
    with passes(model) as fed:
        for route in (recipe, {"custom_generate": "copt"}, recipe):
            fed.clear()
            out = model.generate(**encode(tokenizer, [HARD]), **route, **OPTIONS, prompt_cache=cache)
            assert torch.equal(out, direct_call(name, (HARD,)).sequences)
    assert fed[0][1] <= 2


def test_a_recipe_refuses_bad_options(recipe):
    with pytest.raises(ValueError, match="Did you mean 'parallel_comp'"):
        both(recipe, dict, strategy="parallelcomp")
    with pytest.raises(ValueError, match="Did you mean `tau_a`"):
        both(recipe, lambda: {"tau_aa": 1})


WITHOUT_HF_COPT = """
import json, sys
sys.modules["hf_copt"] = None  # makes every import of it fail
import torch
from transformers import AutoModelForCausalLM

results = []
for folder, attached, ids, options in json.load(sys.stdin):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=attached)
    try:
        results.append(model.generate(torch.tensor(ids), **options).tolist())
    except ImportError as error:
        results.append(str(error))
print(json.dumps(results))
"""


def test_built_pushed_and_attached_recipes_run_without_hf_copt(built, hub, tmp_path):
    def call(name, recipe):
        ids = encode(load(name)[1], QUESTIONS)["input_ids"].tolist()
        return [str(MODELS / name), False, ids, OPTIONS | {"custom_generate": recipe, "trust_remote_code": True}]

    attached = copy_model("qwen3", tmp_path)
    hf_copt.attach_recipe(attached, **STORED)
    calls = [call("qwen3_5", built)]
    calls += [[str(attached), True, call("qwen3", built)[2], BUDGET]]
    calls += [call("qwen3", hf_copt.push_recipe(hub.repo)), call("qwen3", COMMITTED)]
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "TRANSFORMERS_"))}
    env |= {"HF_HOME": str(tmp_path / "home"), "HF_ENDPOINT": hub.url, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_HF_COPT], input=json.dumps(calls), env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    *tokens, refusal = json.loads(done.stdout)
    direct = {name: direct_call(name).sequences.tolist() for name in ("qwen3_5", "qwen3")}
    assert tokens == [direct[name] for name in ("qwen3_5", "qwen3", "qwen3")]
    assert "pip install ." in refusal


def test_a_built_recipe_imports_only_torch_transformers_and_flat_siblings(built):
    """Imports inside functions count too: transformers checks them all before it loads a recipe from the Hub."""
    files = list(Path(built, "custom_generate").glob("*.py"))
    siblings, allowed = (
        {file.stem for file in files},
        {"torch", "transformers", "huggingface_hub", *sys.stdlib_module_names},
    )
    sources = [file for part in ("core", "engine") for file in (ROOT / "hf_copt" / part).rglob("[!_]*.py")]
    assert len(siblings) == len(sources) + 1
    for file in files:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                assert node.level == 1 and node.module in siblings, file.name
            elif isinstance(node, ast.ImportFrom | ast.Import):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                assert {name.partition(".")[0] for name in names} <= allowed, file.name


def test_a_built_recipe_requires_the_versions_that_the_package_does():
    project = (ROOT / "pyproject.toml").read_text()
    assert all(f'"{line}"' in project or f'"{line},' in project for line in REQUIREMENTS)


def test_the_card_has_the_hubs_tag_the_licence_and_the_papers(recipe):
    card = ModelCard.load(Path(recipe["custom_generate"], "README.md"))
    assert (card.data.license, card.data.tags[0]) == ("apache-2.0", "custom_generate")
    assert "2605.20075" in card.text and "2502.14317" in card.text
