"""The direction of imports, and the boundary of a row."""

import ast
import sys
from graphlib import TopologicalSorter

import pytest
from testbed import ROOT

PACKAGE = ROOT / "hf_copt"
MODULES = sorted(PACKAGE.rglob("*.py"))
# A module may import its own part and those before it.
ORDER = (
    *("core.validation", "core.trace", "core.events", "core.gates", "core.share", "core.presets"),
    *("core.formats", "core", "core.rows"),
    *("engine.compat", "engine.cache", "engine.model", "engine.steps", "engine.decoding", "engine.call"),
    *("engine.prefill", "engine"),
    *("common", "serving.worker.support", "serving", "serving.server", "backends", "api"),
    *("evaluation.graders", "evaluation.data", "evaluation.runs", "evaluation.measures", "evaluation.calibration"),
    *("evaluation.reports", "evaluation", "batching", "benchmarks", "recipes", "cli", "__init__", "__main__"),
)
LIBRARIES = {"core": set(), "engine": {"torch", "transformers", "huggingface_hub"}}
# What a back end or a command may not read of a row: the parts that only the row's own phases change.
INSIDE_A_ROW = {"state", "chunks", "moves"}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


def imports(path):
    """Each imported module's name, and the statement."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or ""), node
        elif isinstance(node, ast.Import):
            yield from ((alias.name, node) for alias in node.names)


def own_imports(path):
    """The package's modules that this one imports, also inside functions, apart from the package itself."""
    names = set(map(name_of, MODULES))
    for module, node in imports(path):
        if module.startswith("hf_copt."):
            inner = module.removeprefix("hf_copt.")
            members = {f"{inner}.{alias.name}" for alias in node.names} & names
            yield from members or [inner if inner in names else f"{inner}.__init__"]


def rank(name):
    return ORDER.index(max((part for part in ORDER if f"{name}.".startswith(f"{part}.")), key=len))


def test_every_folder_imports_only_those_before_it_and_no_modules_form_a_circle():
    graph = {name_of(path): set(own_imports(path)) for path in MODULES}
    assert [(name, other) for name, others in graph.items() for other in others if rank(other) > rank(name)] == []
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_module_lies_loose_at_the_top():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", "__main__"}


@pytest.mark.parametrize("part", LIBRARIES)
def test_core_and_engine_import_only_as_a_recipe_can_be_flattened(part):
    paths = sorted((PACKAGE / part).rglob("*.py"))
    assert len(paths) > 20
    for path in paths:
        if path.name == "__init__.py":
            assert len(ast.parse(path.read_bytes()).body) == 1, path
        for module, node in imports(path):
            package = module.partition(".")[0]
            if package != "hf_copt":
                assert package in {*sys.stdlib_module_names, *LIBRARIES[part]}, (path, module)
                continue
            assert isinstance(node, ast.ImportFrom) and node.col_offset == 0, (path, module)
            assert (ROOT / f"{module.replace('.', '/')}.py").is_file(), (path, module)


def test_only_a_row_s_own_modules_change_it_or_read_its_state():
    def reaches_in(node):
        if not isinstance(node, ast.Attribute):
            return False
        if "row" not in ast.unparse(node.value).split("."):
            return False
        return node.attr in INSIDE_A_ROW or node.attr.startswith("_") or not isinstance(node.ctx, ast.Load)

    outside = (path for path in MODULES if not name_of(path).startswith("core.rows."))
    found = [(name_of(path), node) for path in outside for node in ast.walk(ast.parse(path.read_bytes()))]
    assert [(name, ast.unparse(node)) for name, node in found if reaches_in(node)] == []
