"""The two promises: programs that follow the manual of b86db38 keep working, and what any release stored opens whole.

Each folder of tests/released was written by the commit that names it, as tests/support/record_release.py does.
"""

import json
import shutil

import pytest
import torch
from prompt_reading import passes
from recipe_support import BUDGET, STORED, direct_call, module_cache  # noqa: F401  (a fixture)
from record_release import MIXED_GATE, ROWS, RUNS, SETTINGS
from surface import required_positions, surface
from testbed import EASY, HARD, MODELS, ROOT, encode, load, run

import hf_copt
from hf_copt.engine.compat import cache_keyword

RELEASED = ROOT / "tests" / "released"
PROMISED = RELEASED / "b86db38"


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


def test_every_documented_name_argument_and_flag_is_still_there():
    """There may be more of each, and defaults may change."""
    old, new = read(PROMISED / "surface.json"), surface()
    assert set(old["flags"]) <= set(new["flags"])
    for name, members in old["members"].items():
        assert set(members) <= set(new["members"][name]), name
    for name, positional in old["positional"].items():
        now = new["parameters"][name]
        kinds = {word: kind for word, kind, _ in now}
        assert list(kinds)[: len(positional)] == positional and len(required_positions(now)) <= len(positional), name
        assert set(old["keywords"][name]) <= kinds.keys() or "VAR_KEYWORD" in kinds.values(), name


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
    monkeypatch.delattr(hf_copt.engine.strategies, "Call")  # nothing may be generated
    with pytest.raises(ValueError, match="Repeat the command that made the run"):
        hf_copt.calibrate(run=folder, out=tmp_path / "again.json", max_risk=0.7)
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
    assert (config.gate, config.tau_a) == (stored.get("gate", "kappa"), stored["tau_a"])
    assert stored.get("tau_r") in (None, config.tau_r)
    traces = run("qwen3", [row["question"] for row in ROWS], preset=path, tau_a=None, tau_r=None).traces
    assert sum(trace.accepted for trace in traces) / len(ROWS) == stored["expected"]["accepted"]


@pytest.mark.filterwarnings("ignore:.*calibrat")
def test_a_calibration_made_from_fast_hedges_and_looks_up_as_fast_does():
    path, unset = PROMISED / "calibration_fast.json", {"tau_a": -torch.inf, "tau_r": None}
    calibrated = run("qwen3", [HARD], preset=path, **unset, early_exit=False)
    fast = run("qwen3", [HARD], **RUNS["_fast"], **unset, early_exit=False)
    assert calibrated.traces[0].hedged_tokens == fast.traces[0].hedged_tokens > 0
    assert calibrated._passes == fast._passes < fast.traces[0].steps


@each("path", "*/log.jsonl")
def test_a_servers_log_calibrates(path, tmp_path):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    calibration = hf_copt.calibrate(log=path, out=tmp_path / "calibration.json", think_share=0.5)
    assert sum(line["scores"]["logprob"] > calibration["tau_a"] for line in lines) == len(lines) / 2
    audited = hf_copt.calibrate(log=path, out=tmp_path / "calibration.json", max_risk=0.7)
    assert audited["settings"]["prompts"] == len(lines)


@pytest.fixture(scope="module")
def old_recipe(tmp_path_factory):
    """Calls the engine of b86db38, as that release's `hf-copt recipe build` wrote it."""
    folder = tmp_path_factory.mktemp("recipe")
    shutil.unpack_archive(PROMISED / "recipe.tar.xz", folder)
    generate = load("qwen3")[0].load_custom_generate(str(folder), trust_remote_code=True)

    def call(name, **options):
        model, tokenizer = load(name)
        return generate(
            model=model, **encode(tokenizer, [EASY, HARD]), return_dict_in_generate=True, **BUDGET, **options
        )

    return call


WINDOWS = hf_copt.ParallelCompConfig(window_size=4, window_overlap=0)
TODAYS_OBJECTS = {
    "config": lambda model: {"copt_config": hf_copt.CoptConfig(**STORED)},
    "gate": lambda model: {"copt_config": hf_copt.CoptConfig(**MIXED_GATE), "max_thinking_tokens": 8},
    "preset": lambda model: {"copt_config": hf_copt.CoptConfig(preset="agent")},
    "share": lambda model: STORED | {"tau_a": hf_copt.ThinkShare(0.5)},
    "windows": lambda model: STORED | {"document_span": (12, 24), "parallel_comp_config": WINDOWS},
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
        cache = hf_copt.PromptCache()
        first(name, **STORED, prompt_cache=cache)
        with passes(load(name)[0]) as fed:
            assert torch.equal(second(name, **STORED, prompt_cache=cache).sequences, wanted)
        assert fed[0][1] <= 2
