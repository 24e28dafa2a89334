"""Bring the generated parts of the manual up to date: the tables of options, flags and results, and the picture.

A generated part of a page stands between the lines `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import argparse
import importlib
import inspect
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from results_tables import TABLES, table

import hf_copt
from hf_copt.cli.flags import COPT_FLAGS
from hf_copt.cli.main import COMMANDS
from hf_copt.core.config import OPTIONS
from hf_copt.core.gates import GATES
from hf_copt.core.option import Server
from hf_copt.core.presets import AUTO, FAST, PRESETS, Model, model_preset

DOCS = Path(__file__).parents[1] / "docs"
STORED_RUN = DOCS / "results" / "run.tar.xz"
GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)


def listed(names: Sequence[str]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last


def keywords(values: Mapping[str, object]) -> str:
    return ", ".join(f"`{name}={value!r}`" for name, value in values.items()).replace("'", '"')


def options() -> str:
    rows = []
    for name, option in sorted(OPTIONS.items()):
        flag = f"<br>`--{name.replace('_', '-')}`" if name in COPT_FLAGS else ""
        request = "Yes" if Server.REQUEST in option.server else "No"
        rows.append((f"`{name}`{flag}", option.help, option.default_text, request))
    return table(("Option and flag", "Meaning", "Default", "In a request"), rows)


def presets() -> str:
    model = Model._make(["SmolLM3-3B", *(True for _ in Model._fields[1:])])  # Its tokenizer can spell every question.
    known = {name: model_preset(name, {}, model, advise=False) for name in (FAST, AUTO)} | PRESETS
    return table(("`preset`", f"On {model.name}, it sets"), [(f'`"{name}"`', keywords(known[name])) for name in known])


def thresholds() -> str:
    return table(
        ("`gate`", *(f'`"{name}"`' for name in GATES)),
        [("Default `tau_a`", *(str(gate.default_threshold) for gate in GATES.values()))],
    )


def windows() -> str:
    attributes = (inspect.getdoc(hf_copt.ParallelCompConfig) or "").partition("Attributes:")[2]
    entries = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", attributes, re.MULTILINE)
    return table(("Option", "Meaning"), [(f"`{name}`", " ".join(text.split())) for name, text in entries])


def commands() -> str:
    return table(("Command", "What it does"), [(f"`hf-copt {name}`", text) for name, text in COMMANDS.items()])


def arguments(command: str, parser: argparse.ArgumentParser) -> Iterator[tuple[str, tuple[str, str]]]:
    """For each argument of `parser` and of its subcommands: the command, and the argument's row."""
    formatter = argparse.HelpFormatter(command)
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from arguments(f"{command} {name}", inner)
        elif action.dest != "help" and not (
            action.dest in COPT_FLAGS and (action.help or "").startswith(COPT_FLAGS[action.dest]["help"])
        ):
            values = formatter._format_args(action, action.dest.upper()) if action.nargs != 0 else ""
            spelling = f"{', '.join(action.option_strings)} {values}".strip()
            yield command, (f"`{spelling}`", action.help or "")


def flags() -> str:
    takers: dict[tuple[str, str], list[str]] = {}
    for name in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"hf_copt.cli.{name}").add_arguments(parser)
        for command, row in arguments(name, parser):
            takers.setdefault(row, []).append(command)
    groups: dict[tuple[str, ...], list[tuple[str, str]]] = {}
    for row, names in sorted(takers.items(), key=lambda item: -len(item[1])):
        groups.setdefault(tuple(names), []).append(row)
    return "\n\n".join(f"### {listed(names)}\n\n{table(('Flag', 'Meaning'), rows)}" for names, rows in groups.items())


def from_the_run() -> tuple[dict[str, str], str]:
    """The stored run's tables by their names, and the picture that `eval` draws of it."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.unpack_archive(STORED_RUN, run := Path(folder), filter="data")
        hf_copt.evaluate(None, None, run)
        return {part.__name__: part(run) for part in TABLES}, (run / "plot.svg").read_text(encoding="utf-8")


def updates() -> dict[Path, str]:
    """The new text of each file that is out of date."""
    parts, picture = from_the_run()
    parts |= {part.__name__: part() for part in (options, presets, thresholds, windows, commands, flags)}
    texts = {DOCS / "plot.svg": picture}
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        texts[page] = GENERATED.sub(lambda found: f"{found[1]}\n{parts[found[2]]}\n\n", page.read_text("utf-8"))
    return {path: text for path, text in texts.items() if not path.exists() or path.read_text("utf-8") != text}


if __name__ == "__main__":
    for path, text in updates().items():
        path.write_text(text, encoding="utf-8")
        print(f"Updated {path}")
