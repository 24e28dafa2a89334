"""The public names, arguments and flags of the hf-copt that is imported."""

import argparse
import importlib
import inspect
import re

import hf_copt
from hf_copt.cli.main import COMMANDS
from hf_copt.engine.strategies import recipe


def parameters(function):
    """Each parameter's name, kind and default, in order."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)] for p in found]


def members(kind):
    """Those that this package defines. What is inherited changes with transformers."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("hf_copt")]
    own = {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in own if not name.startswith("_"))


def flags(parser, prefix):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, sub in action.choices.items():
                yield from flags(sub, f"{prefix} {name}")
            continue
        for flag in action.option_strings or [action.dest]:
            yield f"{prefix} {flag}"
            yield from (f"{prefix} {flag} {choice}" for choice in action.choices or ())


def surface():
    values = {name: getattr(hf_copt, name) for name in hf_copt.__all__} | {"recipe": recipe}
    found = {"parameters": {}, "members": {}, "flags": []}
    for name, value in values.items():
        found["members"][name] = members(value) if inspect.isclass(value) else []
        if name not in ("BoundedResult", "CoptOutput"):  # a dict, and transformers' own fields
            found["parameters"][name] = parameters(value)
    for command in COMMANDS:
        if command != "serve":  # its flags are vLLM's
            parser = argparse.ArgumentParser()
            importlib.import_module(f"hf_copt.cli.{command}").add_arguments(parser)
            found["flags"] += flags(parser, command)
    return found


def documented(found, root):
    """The part of a surface that the user docs of the checkout at `root` show, without the defaults.

    A name counts if it stands in their code, as itself or as a flag. A function's positional arguments are those
    that it requires.
    """
    pages = [root / "README.md", *(page for page in root.glob("docs/**/*.md") if page.name != "development.md")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    words = set(re.findall(r"\w+", code)) | {flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", code)}
    spelt = {*re.findall(r"--[\w-]+", code), *re.findall(r"[\w-]+", code)}
    names = [name for name in found["members"] if name in words]
    callables = {name: found["parameters"][name] for name in names if name in found["parameters"]}
    return {
        "members": {name: [member for member in found["members"][name] if member in words] for name in names},
        "positional": {name: required_positions(given) for name, given in callables.items()},
        "keywords": {
            name: [word for word, kind, _ in given if word in words and not kind.startswith("VAR")]
            for name, given in callables.items()
        },
        "flags": [flag for flag in found["flags"] if spelt.issuperset(flag.split())],
    }


def required_positions(given):
    return [name for name, kind, default in given if kind == "POSITIONAL_OR_KEYWORD" and default == "required"]
