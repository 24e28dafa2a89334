"""`hf-copt recipe build`, `attach` and `push`: what they write, and what they leave alone."""

# ruff: noqa: F811  (a test names an imported fixture as its parameter)

import hashlib
import json

import pytest
import torch
from recipe_support import BUDGET, QUESTIONS, STORED, copy_model, direct_call, hub, module_cache, snapshot  # noqa: F401  (fixtures)
from testbed import HARD, encode, load
from transformers import AutoModelForCausalLM, GenerationConfig, pipeline

import hf_copt
from hf_copt.cli.flags import COPT_FLAGS
from hf_copt.cli.main import main
from hf_copt.recipes import folders
from hf_copt.recipes.contents import recipe_files

SETTINGS = "generation_config.json"
CURRENT = {f"custom_generate/{name}": data for name, data in recipe_files().items()}
FOREIGN = b"def generate(model): ...\n"


def older_recipe():
    """A recipe as another release wrote it: one file differs, and one has since been dropped."""
    files = {"generate.py": b"# older\n", "dropped.py": b"# dropped\n"}
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    files["manifest.json"] = json.dumps({"hf_copt_version": "0.0.1", "sha256": digests}).encode()
    return {f"custom_generate/{name}": data for name, data in files.items()}


IN_THE_WAY = {
    "another recipe": {"custom_generate/generate.py": FOREIGN},
    "an edited file": CURRENT | {"custom_generate/engine_strategies.py": FOREIGN},
    "another manifest": {"custom_generate/manifest.json": b"[]"},
    "a broken manifest": older_recipe() | {"custom_generate/manifest.json": b"{"},
}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def flags_for(options):
    return [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", str(value))]


def settings(folder):
    return json.loads((folder / SETTINGS).read_bytes())


@pytest.fixture
def folder(tmp_path):
    return copy_model("qwen3", tmp_path)


def test_build_writes_the_recipe_and_its_card(tmp_path, capsys):
    target = tmp_path / "new" / "recipe"
    assert main(["recipe", "build", str(target)]) == 0
    assert f"custom_generate={str(target)!r}" in capsys.readouterr().out
    written = snapshot(target)
    assert b'custom_generate="path/to/this/folder"' in written.pop("README.md")
    assert written == CURRENT


@pytest.mark.parametrize("command", [hf_copt.build_recipe, hf_copt.attach_recipe])
def test_an_older_recipe_is_updated_and_other_files_stay(folder, command):
    write(folder, {"README.md": b"mine", "custom_generate/notes.txt": b"mine"})
    others = snapshot(folder)
    write(folder, older_recipe())
    for _ in range(2):
        command(folder)
        assert snapshot(folder) == others | CURRENT


def test_an_interrupted_update_is_finished_by_the_next(folder, monkeypatch):
    others, real = snapshot(folder), folders._write
    write(folder, older_recipe())

    def fail_at_the_end(path, data):
        if path.name == "manifest.json":
            raise KeyboardInterrupt
        real(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(folders, "_write", fail_at_the_end)
        assert main(["recipe", "attach", str(folder)]) == 130
    hf_copt.attach_recipe(folder)
    assert snapshot(folder) == others | CURRENT


@pytest.mark.parametrize("command", [["build"], ["attach", "--tau-a", "1"]])
@pytest.mark.parametrize("case", IN_THE_WAY)
def test_files_of_others_are_never_replaced(folder, command, case, capsys):
    write(folder, IN_THE_WAY[case])
    before = snapshot(folder)
    assert main(["recipe", *command, str(folder)]) == 2
    assert "Move them away" in capsys.readouterr().err
    assert snapshot(folder) == before


def test_a_linked_recipe_folder_is_not_written_through(folder, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (folder / "custom_generate").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(FileExistsError, match="is a link"):
        hf_copt.attach_recipe(folder)
    assert snapshot(tmp_path / "elsewhere") == {}


def test_an_attached_model_runs_copt_on_plain_generate(name, tmp_path):
    folder, (_, tokenizer) = copy_model(name, tmp_path), load(name)
    assert settings(folder)["_from_model_config"] is True
    assert main(["recipe", "attach", str(folder), *flags_for(STORED)]) == 0
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=True)
    out = model.generate(**encode(tokenizer, QUESTIONS), **BUDGET)
    assert torch.equal(out, direct_call(name).sequences)


def test_the_ways_to_call_an_attached_model(folder):
    hf_copt.attach_recipe(folder, tau_a=-torch.inf, max_thinking_tokens=6)
    original, tokenizer = load("qwen3")
    ids, budget = encode(tokenizer, [HARD])["input_ids"], {"max_new_tokens": 80}
    stored = original.generate(ids, custom_generate="copt", tau_a=-torch.inf, max_thinking_tokens=6, **budget)
    stock = original.generate(ids, **budget)
    assert stored.tolist() != stock.tolist()

    pipe = pipeline("text-generation", str(folder), trust_remote_code=True, device="cpu", do_sample=False)
    (record,) = pipe([{"role": "user", "content": HARD}], return_tensors=True, **budget)
    assert [record["generated_token_ids"]] == stored.tolist()
    model = pipe.model
    assert torch.equal(model.generate(ids, GenerationConfig(**budget)), stored)
    assert torch.equal(model.generate(ids, custom_generate="copt", **budget), stored)
    assert model.generate(ids, tau_a=torch.inf, return_dict_in_generate=True, **budget).traces[0].accepted
    assert torch.equal(type(model).generate(model, ids, **budget), stock)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(folder).generate(ids, **budget), stock)


def test_attach_adds_to_the_settings_and_changes_nothing_else(folder):
    write(folder, {SETTINGS: json.dumps(settings(folder) | {"note": ["é", 1], "tau_r": 9}).encode()})
    (folder / SETTINGS).chmod(0o640)
    before, original = snapshot(folder), settings(folder)
    hf_copt.attach_recipe(folder, preset="agent", tau_a=torch.inf, window_size=64)
    stored = hf_copt.attach_recipe(folder, copt_config=hf_copt.CoptConfig(draft_max_new_tokens=7))
    assert stored == {
        "copt_config": {"tau_a": "inf", "tau_r": 0.0, "draft_max_new_tokens": 7, "gate": "kappa"},
        "parallel_comp_config": {"window_size": 64},
    }
    assert settings(folder) == original | stored | {"_from_model_config": False, "tau_r": 0.0}
    assert (folder / SETTINGS).stat().st_mode & 0o777 == 0o640
    after = snapshot(folder)
    assert after == before | CURRENT | {SETTINGS: after[SETTINGS]}
    assert hf_copt.attach_recipe(folder) == stored
    assert snapshot(folder) == after


def test_attach_takes_every_option_as_a_flag_and_stores_a_calibrations_values(folder, tmp_path, capsys):
    (tmp_path / "calibration.json").write_text('{"tau_a": 0.25, "rows": 100}')
    values = {
        "tau_r": "-inf",
        "draft_max_new_tokens": 0,
        "max_thinking_tokens": 5,
        "min_answer_tokens": 4,
        "task_type": "math",
        "show_draft": "never",
        "thinking_format": "plain",
        "end_of_thinking_text": "A:",
        "restart_think_text": "B:",
        "restart_end_think_text": "C:",
        "self_check_text": "Sure?",
        "early_exit": 0.5,
        "confirm": 0.75,
        "hedge": 8,
        "give_up": 0.25,
        "judge_after": 16,
    }
    listed = {"self_check_answers": ["Y", "N"], "record_gates": ["mixed"], "early_exit_text": {"yes": "Ja"}}
    listed |= {"wrap_up": True, "draft": False}
    lists = ["--self-check-answers", "Y", "N", "--record-gates", "mixed", "--early-exit-text", '{"yes": "Ja"}']
    lists += ["--wrap-up", "--no-draft"]
    flags = [*flags_for(values), *lists, "--no-ensure-answer", "--preset", str(tmp_path / "calibration.json")]
    assert main(["recipe", "attach", str(folder), *flags]) == 0
    stored = GenerationConfig.from_pretrained(folder).copt_config
    assert stored == values | {"tau_a": 0.25, "ensure_answer": False, "gate": "kappa"} | listed
    assert {*stored, "preset"} == set(COPT_FLAGS)
    assert json.dumps(stored) in capsys.readouterr().out


def test_attach_leaves_the_blobs_of_the_hubs_cache_alone(folder, tmp_path):
    write(folder, older_recipe())
    blobs, revision = snapshot(folder), tmp_path / "revision"
    (revision / "custom_generate").mkdir(parents=True)
    for name in blobs:
        (revision / name).symlink_to(folder / name)
    hf_copt.attach_recipe(revision, tau_a=0.5)
    assert snapshot(folder) == blobs
    assert snapshot(revision).items() >= CURRENT.items()
    assert settings(revision)["copt_config"] == {"tau_a": 0.5}


def test_attach_keeps_the_end_token_of_a_model_without_a_generation_config(folder):
    (folder / SETTINGS).unlink()
    before = AutoModelForCausalLM.from_pretrained(folder).generation_config
    hf_copt.attach_recipe(folder, tau_a=0.5)
    after = AutoModelForCausalLM.from_pretrained(folder).generation_config
    assert after.eos_token_id == load("qwen3")[1].eos_token_id
    assert after.to_dict() == before.to_dict() | {"copt_config": {"tau_a": 0.5}, "_from_model_config": False}


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({}, {"tau_aa": 1}, "Did you mean 'tau_a'"),
        ({}, {"tau_a": torch.nan}, "must be a number"),
        ({}, {"preset": "missing.json"}, "neither a preset's name nor a file"),
        ({}, {"window_size": 0}, "at least 1"),
        ({SETTINGS: b"{"}, {}, "not valid JSON"),
        ({SETTINGS: b"[]"}, {}, "JSON object"),
    ],
)
def test_attach_changes_nothing_after_bad_input(folder, files, options, message):
    write(folder, files)
    before = snapshot(folder)
    with pytest.raises(ValueError, match=message):
        hf_copt.attach_recipe(folder, **options)
    assert snapshot(folder) == before


def test_attach_needs_a_models_folder(tmp_path, capsys):
    assert main(["recipe", "attach", str(tmp_path / "Qwen3")]) == 2
    assert "hf download" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("flags", [[], ["--private"]])
def test_push_creates_the_repository_in_one_commit(hub, flags, capsys):
    assert main(["recipe", "push", "copt", *flags]) == 0
    assert "custom_generate='owner/copt'" in capsys.readouterr().out
    assert b'custom_generate="owner/copt"' in hub.files["README.md"]
    assert hub.files == CURRENT | {".gitattributes": b"", "README.md": hub.files["README.md"]}
    assert (hub.commits, hub.private) == (1, bool(flags))


def test_push_updates_an_older_recipe_and_keeps_other_files(hub):
    others = {"README.md": b"mine", "model.safetensors": b"weights", "custom_generate/notes.txt": b"mine"}
    hub.files = others | older_recipe()
    for _ in range(2):
        hf_copt.push_recipe(hub.repo)
        assert (hub.files, hub.commits) == (others | CURRENT, 1)


def test_push_uploads_nothing_when_it_should_not(hub, monkeypatch):
    hub.files = dict(IN_THE_WAY["another recipe"])
    with pytest.raises(FileExistsError, match=r"owner/copt/custom_generate has .*generate\.py"):
        hf_copt.push_recipe(hub.repo)
    hub.files = {}
    with pytest.raises(ValueError, match="exists and is public"):
        hf_copt.push_recipe(hub.repo, private=True)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(OSError, match="hf auth login"):
        hf_copt.push_recipe(hub.repo)
    assert hub.commits == 0


def test_attaching_another_gate_drops_the_stored_threshold(tmp_path):
    folder = copy_model("qwen3", tmp_path)
    hf_copt.attach_recipe(folder, tau_a=0.3)
    assert hf_copt.attach_recipe(folder, gate="entropy") == {"copt_config": {"gate": "entropy"}}
    assert hf_copt.attach_recipe(folder, preset="auto") == {"copt_config": {"preset": "auto"}}
    with pytest.raises(ValueError, match="cannot be stored"):
        hf_copt.attach_recipe(folder, gate=len)
