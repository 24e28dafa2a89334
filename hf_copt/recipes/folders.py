"""Write the recipe into a folder of its own, or into a model's."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from hf_copt.api.saving import OPTION_GROUPS, check_storable
from hf_copt.common.writing import replacing
from hf_copt.core.config import OPTION_NAMES
from hf_copt.core.validation import suggestion
from hf_copt.core.window_config import WINDOW_OPTION_NAMES
from hf_copt.recipes.contents import CARD, FOLDER, changes, model_card

SETTINGS = "generation_config.json"


def build_recipe(directory: str | os.PathLike[str]) -> str:
    """Write a recipe that needs only torch and transformers, and return the string to pass as `custom_generate=`.

    An earlier build in `directory` is brought up to date. A README.md that is already there is kept.

    Raises:
        FileExistsError: `custom_generate/` there holds another recipe, or an edited one. Nothing is changed.
    """
    root = Path(directory).expanduser().absolute()
    _install(root / FOLDER)
    if not os.path.lexists(root / CARD):
        _write(root / CARD, model_card("path/to/this/folder"))
    return str(root)


def attach_recipe(model_dir: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Make the model in `model_dir` run CopT on plain `generate`, when it is loaded with `trust_remote_code=True`.

    Args:
        model_dir: A folder from `save_pretrained` or `hf download`.
        options: CopT's and ParallelComp's, flat or as `copt_config=` and `parallel_comp_config=`. They are stored in
            generation_config.json over those already there, and a preset as its values.

    Returns:
        The `copt_config` and the `parallel_comp_config` that are now stored, under those keys.

    Raises:
        FileExistsError: The model has another recipe, or an edited one. As after a bad option, nothing is changed.
    """
    root = Path(model_dir).expanduser()
    if not (root / "config.json").is_file():
        raise FileNotFoundError(
            f"{root} is not a model's folder: it has no config.json. For a model on the Hub, first run "
            "`hf download NAME --local-dir FOLDER`."
        )
    before = _read_settings(root)
    after = _with_options(before, options)
    _install(root / FOLDER)
    if after != before:
        _write(root / SETTINGS, (json.dumps(after, indent=2) + "\n").encode())
    return {key: after[key] for key in OPTION_GROUPS if key in after}


def _read_settings(root: Path) -> dict[str, Any]:
    path, remedy = root / SETTINGS, "Nothing was changed. Repair the file, or download it again."
    if not os.path.lexists(path):
        # Once the file exists, transformers no longer takes the end tokens and the like from config.json.
        derived = GenerationConfig.from_pretrained(root, config_file_name="config.json", _from_model_config=True)
        return dict(json.loads(derived.to_json_string()))
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). {remedy}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{path} does not hold a JSON object. {remedy}")
    return settings


def _with_options(settings: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    known = (*OPTION_GROUPS, *OPTION_NAMES, *WINDOW_OPTION_NAMES)
    for name in options:
        if name not in known:
            raise ValueError(f"There is no option `{name}` to store. {suggestion(name, known)}")
    result = dict(settings)
    for key, (names, resolve) in OPTION_GROUPS.items():
        stored, given = ((source.get(key), _pick(source, names)) for source in (settings, options))
        if merged := resolve(*given, stored=stored).to_dict():
            check_storable(merged)
            # An option that the file has at its top level outranks the group, so it has to agree with it.
            result |= {key: merged} | _pick(merged, tuple(settings))
            result = {name: value for name, value in result.items() if name not in names or name in merged}
            # Under this mark, transformers drops every key that it does not know.
            if settings.get("_from_model_config"):
                result["_from_model_config"] = False
    return dict(json.loads(json.dumps(result)))


def _pick(mapping: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name in names}


def _install(folder: Path) -> None:
    if folder.is_symlink() or folder.is_file():
        raise FileExistsError(f"{folder} is a link or a file, not a folder. Nothing was changed. Move it away.")
    present = {path.name: path.read_bytes() for path in folder.glob("*") if path.is_file()}
    planned = changes(present, str(folder))
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in planned.items():
        if data is None:
            (folder / name).unlink()
        else:
            _write(folder / name, data)


def _write(path: Path, data: bytes) -> None:
    """Replace a link instead of writing through it: in the Hub's cache, other revisions share its target."""
    with replacing(path) as file:
        file.write(data)
        if path.exists():
            shutil.copymode(path, file.name)
