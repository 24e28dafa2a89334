"""What a self-contained recipe holds, and what may change where one is written."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from importlib.resources import files

from hf_copt import __version__

FOLDER, MANIFEST, CARD = "custom_generate", "manifest.json", "README.md"
PACKAGES = ("core", "engine")
# transformers checks these and installs nothing. It understands only one comparison a line.
REQUIREMENTS = ("torch>=2.6", "transformers>=5.17")
ENTRY = f'''# SPDX-License-Identifier: Apache-2.0
"""CopT (arXiv 2605.20075) and ParallelComp (arXiv 2502.14317), written here by hf-copt {__version__}."""

from .engine_continuous import register_continuous_batching
from .engine_strategies import recipe as generate

__all__ = ["generate"]

register_continuous_batching()
'''


def recipe_files() -> dict[str, bytes]:
    """The files of `custom_generate/` by name. The last is a manifest with the digests of the others."""
    found = {name: source for package in PACKAGES for name, source in _flattened(package)}
    found |= {"requirements.txt": "\n".join([*REQUIREMENTS, ""]).encode(), "generate.py": ENTRY.encode()}
    manifest = {"hf_copt_version": __version__, "sha256": {name: _digest(data) for name, data in found.items()}}
    return found | {MANIFEST: (json.dumps(manifest, indent=2) + "\n").encode()}


def _flattened(package: str) -> Iterator[tuple[str, bytes]]:
    """The modules under `hf_copt.<package>` as siblings, line for line. transformers loads no nested recipe."""
    for entry in sorted(files(f"hf_copt.{package}").iterdir(), key=lambda entry: entry.name):
        if entry.joinpath("__init__.py").is_file():
            yield from _flattened(f"{package}.{entry.name}")
        elif entry.name.endswith(".py") and entry.name != "__init__.py":
            source = re.sub(
                r"^from hf_copt\.([\w.]+) import",
                lambda match: f"from .{match[1].replace('.', '_')} import",
                entry.read_text(encoding="utf-8"),
                flags=re.MULTILINE,
            )
            yield f"{package.replace('.', '_')}_{entry.name}", source.encode()


def model_card(recipe: str) -> bytes:
    """The card, whose example loads the recipe by the name `recipe`."""
    return files("hf_copt.recipes").joinpath("card.md").read_bytes().replace(b"<recipe>", recipe.encode())


def changes(present: Mapping[str, bytes], where: str) -> dict[str, bytes | None]:
    """What makes the `present` files of a `custom_generate/` the current recipe: new contents, or `None` to delete.

    Only a file that the manifest shows to be an unedited copy of ours is replaced or deleted. Changes applied in
    order can be interrupted and worked out again, since the manifest comes last.

    Raises:
        FileExistsError: Any other file is in the way. The message calls the folder `where`.
    """
    wanted, recorded = recipe_files(), _recorded_digests(present.get(MANIFEST, b"{}"))
    ours = {name for name, data in present.items() if recorded.get(name) == _digest(data)}
    writes = {name: data for name, data in wanted.items() if present.get(name) != data}
    if in_the_way := sorted(writes.keys() & present.keys() - ours - ({MANIFEST} if recorded else set())):
        raise FileExistsError(
            f"{where} has files that hf-copt did not write, or that were edited since: {', '.join(in_the_way)}. "
            "Nothing was changed. Move them away, or choose another place for the recipe."
        )
    return {**dict.fromkeys(sorted(ours - wanted.keys())), **writes}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _recorded_digests(manifest: bytes) -> dict[str, str]:
    """Empty unless the manifest is ours. `changes` then refuses it like any other foreign file."""
    try:
        data = json.loads(manifest)
    except ValueError:
        return {}
    digests = data.get("sha256") if isinstance(data, dict) and "hf_copt_version" in data else None
    return digests if isinstance(digests, dict) else {}
