"""The two promises: programs written against a release keep working, and what it stored opens whole.

Each folder of tests/released was written by the commit that names it, as tests/support/record_release.py does.
"""

import json
import shutil

import pytest
import torch
from recipe_support import BUDGET, STORED, direct_call, module_cache  # noqa: F401  (a fixture)
from record_release import ROWS, RUNS, SETTINGS, public_objects
from surface import surface
from testbed import EASY, HARD, MODELS, ROOT, encode, load, run

import hf_copt
from hf_copt.engine.compat import cache_keyword

RELEASED = ROOT / "tests" / "released"


def each(name, pattern):
    """Run a test on every release's files of this pattern."""
    return pytest.mark.parametrize(
        name, sorted(RELEASED.glob(pattern)), ids=lambda path: str(path.relative_to(RELEASED))
    )


def read(path):
    return json.loads(path.read_bytes())


def assert_holds(new, old, place=""):
    """`new` must have all that `old` has, format versions aside."""
    if isinstance(old, dict):
        for key in old.keys() - {"format_version"}:
            assert key in new, f"{place}/{key}"
            assert_holds(new[key], old[key], f"{place}/{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), place
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, f"{place}/{index}")
    else:
        assert new == (pytest.approx(old) if isinstance(old, float) else old), place


@each("release", "*")
def test_every_name_argument_and_flag_is_still_there(release):
    old, new = read(release / "surface.json"), surface()
    assert set(old["flags"]) <= set(new["flags"])
    for name, members in old["members"].items():
        assert set(members) <= set(new["members"][name]), name
    for name, parameters in old["parameters"].items():
        now = new["parameters"][name]
        positional = [parameter for parameter in parameters if parameter[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[: len(positional)] == positional, name
        assert all(parameter in now for parameter in parameters), name
        assert all(parameter in parameters or parameter[2] != "required" for parameter in now), name


@each("release", "*")
def test_traces_open_whole(release):
    stored = [json.loads(line) for line in (release / "traces.jsonl").read_text().splitlines()]
    traces = [hf_copt.CoptTrace.from_dict(data) for data in stored]
    assert_holds([trace.to_dict() for trace in traces], stored)
    scored = [(data.get("gate", "kappa"), data.get("score", data["kappa_a"])) for data in stored]
    assert [(trace.gate, trace.score) for trace in traces] == scored


@each("stored", "*/run*")
def test_a_run_is_summarised_as_it_was_and_calibrates_again(stored, tmp_path, monkeypatch):
    folder, suffix = shutil.copytree(stored, tmp_path / "run"), stored.name.removeprefix("run")
    monkeypatch.delattr(hf_copt.engine.strategies, "decode")  # nothing may be generated
    old, new = (
        read(folder / "summary.json"),
        hf_copt.evaluate(MODELS / "qwen3", ROWS, folder, **SETTINGS, **RUNS[suffix]),
    )
    old.pop("conclusion", None)  # advice in prose, which names the folder
    old.pop("model_files", None)  # the times of this checkout's files
    old.get("graded_by", {}).pop("revision", None)  # A corrected grader grades again, here to the same result.
    assert_holds(new, old)
    gate, before = RUNS[suffix].get("gate", "kappa"), read(stored.with_name(f"calibration{suffix}.json"))
    calibration = hf_copt.calibrate(run=folder, out=tmp_path / "again.json", max_risk=0.7, gate=gate)
    assert_holds(
        calibration, {key: before[key] for key in ("tau_a", "tau_r", "pays", "risk", "expected") if key in before}
    )


@each("path", "*/calibration*.json")
@pytest.mark.filterwarnings("ignore:.*calibrat")
def test_a_calibration_still_sets_its_gate_and_threshold(path):
    stored, config = read(path), hf_copt.CoptConfig(preset=path)
    # A recipe that the release built reads a config through `to_dict`, and refuses a name that it does not know.
    known = set(read(path.with_name("surface.json"))["members"]["CoptConfig"])
    assert {*config.to_dict(), *hf_copt.CoptConfig(preset="agent").to_dict()} <= known
    assert (config.gate, config.tau_a) == (stored.get("gate", "kappa"), stored["tau_a"])
    assert stored.get("tau_r") in (None, config.tau_r)
    traces = run("qwen3", [row["question"] for row in ROWS], preset=path, tau_a=None, tau_r=None).traces
    assert sum(trace.accepted for trace in traces) / len(ROWS) == stored["expected"]["accepted"]


@pytest.fixture(scope="module")
def old_recipe(tmp_path_factory):
    """Calls the engine of cb71651, as that release's `hf-copt recipe build` wrote it."""
    folder = tmp_path_factory.mktemp("recipe")
    shutil.unpack_archive(RELEASED / "cb71651" / "recipe.tar.xz", folder)
    generate = load("qwen3")[0].load_custom_generate(str(folder), trust_remote_code=True)

    def call(name, **options):
        model, tokenizer = load(name)
        return generate(
            model=model, **encode(tokenizer, [EASY, HARD]), return_dict_in_generate=True, **BUDGET, **options
        )

    return call


TODAYS_OBJECTS = {
    "config": lambda model: {"copt_config": hf_copt.CoptConfig(**STORED)},
    "gate": lambda model: {"copt_config": public_objects()[0], "max_thinking_tokens": 8},
    "preset": lambda model: {"copt_config": hf_copt.CoptConfig(preset="agent")},
    "share": lambda model: STORED | {"tau_a": hf_copt.ThinkShare(0.5)},
    "windows": lambda model: STORED | {"document_span": (12, 24), "parallel_comp_config": public_objects()[2]},
    "int8": lambda model: STORED | {cache_keyword(model): hf_copt.Int8Cache(model.config, 4)},
}


@pytest.mark.parametrize("make", TODAYS_OBJECTS.values(), ids=TODAYS_OBJECTS)
def test_a_released_recipe_takes_todays_objects_and_gives_todays_tokens(old_recipe, make):
    model, _ = load("qwen3")
    today = run("qwen3", [EASY, HARD], **{"tau_a": None, "tau_r": None} | make(model))
    assert torch.equal(old_recipe("qwen3", **make(model)).sequences, today.sequences)


def test_a_released_recipe_reports_to_todays_guard_and_recorder(old_recipe):
    guard, recorder = hf_copt.GenerationGuard(max_seconds=1e-9), hf_copt.TraceRecorder()
    out = old_recipe("qwen3", stopping_criteria=[guard], on_event=recorder)
    assert guard.reasons == ["time_limit"] * 2 and recorder.traces == out.traces


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
def test_a_released_recipe_and_the_package_share_a_prompt_cache(old_recipe, name):
    def package(name, **options):
        return run(name, [EASY, HARD], **options)

    wanted = direct_call(name, (EASY, HARD)).sequences
    for first, second in ((old_recipe, package), (package, old_recipe)):
        cache, fed = hf_copt.PromptCache(), []
        first(name, **STORED, prompt_cache=cache)
        with load(name)[0].get_input_embeddings().register_forward_pre_hook(lambda _, ids, to=fed: to.append(ids[0])):
            assert torch.equal(second(name, **STORED, prompt_cache=cache).sequences, wanted)
        assert fed[0].shape[1] <= 2
