"""The direction of imports, and the boundary of a row."""

import ast
import sys

import pytest
from testbed import ROOT

MODULES = sorted((ROOT / "hf_copt").rglob("*.py"))
# A module may import its own part and those before it.
ORDER = (
    *("core.validation", "core.trace", "core.events", "core.gates", "core.share", "core.presets"),
    *("core.formats", "core"),
    *("core.rows", "engine.compat", "engine.cache", "engine.model", "engine.steps", "engine.decoding"),
    *("engine.call", "engine.prefill", "engine.running", "engine.strategies", "engine.replies", "engine.continuous"),
)
LIBRARIES = {"core": set(), "engine": {"torch", "transformers", "huggingface_hub"}}


def name_of(path):
    return ".".join(path.relative_to(ROOT / "hf_copt").with_suffix("").parts)


def imports(path):
    """Each imported module's name, and the statement."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or ""), node
        elif isinstance(node, ast.Import):
            yield from ((alias.name, node) for alias in node.names)


def rank(name):
    return ORDER.index(max((part for part in ORDER if f"{name}.".startswith(f"{part}.")), key=len))


@pytest.mark.parametrize("part", LIBRARIES)
def test_core_and_engine_import_only_downwards_and_as_a_recipe_can_be_flattened(part):
    paths = sorted((ROOT / "hf_copt" / part).rglob("*.py"))
    assert len(paths) > 20
    for path in paths:
        if path.name == "__init__.py":
            assert len(ast.parse(path.read_bytes()).body) == 1, path
        for module, node in imports(path):
            package, _, inner = module.partition(".")
            if package != "hf_copt":
                assert package in {*sys.stdlib_module_names, *LIBRARIES[part]}, (path, module)
                continue
            assert isinstance(node, ast.ImportFrom) and node.col_offset == 0, (path, module)
            assert (ROOT / f"{module.replace('.', '/')}.py").is_file(), (path, module)
            assert inner.startswith(("core.", "engine.")) and rank(inner) <= rank(name_of(path)), (path, module)


def test_only_the_entry_point_imports_the_command_line():
    importers = {name_of(path) for path in MODULES for module, _ in imports(path) if module.startswith("hf_copt.cli")}
    assert {name for name in importers if not name.startswith("cli.")} == {"__main__"}


def test_back_ends_use_a_rows_methods_and_never_its_state():
    def reaches_in(node):
        return (
            isinstance(node, ast.Attribute)
            and node.attr in ("state", "chunks")
            and ast.unparse(node.value).endswith("row")
        )

    users = {name_of(path) for path in MODULES if any(map(reaches_in, ast.walk(ast.parse(path.read_bytes()))))}
    assert {name for name in users if not name.startswith(("core.", "engine.prefill.", "serving.server."))} == set()
