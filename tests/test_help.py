"""`--help` is short and quick, and `--help-all` is whole."""

import argparse
import importlib
import re
import subprocess
import sys

import pytest
from surface import flags
from testbed import ROOT

from hf_copt.benchmarks import models, run
from hf_copt.cli import bench
from hf_copt.cli.main import COMMANDS, main
from hf_copt.engine.cache import int8_store

# It prints, for each command line, which of the slow packages have been imported by its end.
ENTRY_POINT = """
import contextlib, sys, _hf_copt_command
for line in sys.argv[1:]:
    sys.argv[1:] = line.split()
    with contextlib.suppress(SystemExit):
        _hf_copt_command.main()
    print("imported:", *(name for name in ("torch", "transformers", "numpy") if name in sys.modules))
"""


def listed(capsys, *argv):
    with pytest.raises(SystemExit, match="0"):
        main(argv)
    return {flag for line in re.findall(r"^  (-.*?)(?:  |$)", capsys.readouterr().out, re.M) for flag in line.split()}


@pytest.mark.parametrize("command", [*(name for name in COMMANDS if name != "recipe"), "recipe attach"])
def test_help_lists_a_few_flags_and_help_all_the_rest(command, capsys):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"hf_copt.cli.{command.split()[0]}").add_arguments(parser)
    every = set(re.findall(rf"^{command} (--\S+)$", "\n".join(flags(parser, command.split()[0])), re.M))
    assert len(every) > 16
    assert every <= {flag.rstrip(",") for flag in listed(capsys, *command.split(), "--help-all")}
    short = listed(capsys, *command.split(), "--help")
    assert len(short & every) <= 15
    assert {"--help-all", "--mode" if command == "bench" else "--preset"} <= short


def entry_point(*lines, then=""):
    command = [sys.executable, "-c", ENTRY_POINT + then, *lines]
    return subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout


def test_no_help_and_no_mistyped_flag_waits_for_torch():
    commands = [*COMMANDS, "recipe attach"]
    lines = ["-h", "ask --wrong", *(f"{command} {flag}" for command in commands for flag in ("--help", "--help-all"))]
    printed = entry_point(*lines)
    assert dict(zip(lines, re.findall(r"^imported:(.*)", printed, re.M), strict=True)) == dict.fromkeys(lines, "")
    assert re.findall(r"^usage: hf-copt (\w+(?: attach)?)", printed, re.M)[::2] == commands


def test_a_command_that_runs_has_the_whole_package():
    line = "ask sum --json --max-new-tokens 40 --model tests/models/qwen3"
    printed = entry_point(line, then="import hf_copt; print(all(hasattr(hf_copt, name) for name in hf_copt.__all__))")
    assert '"finish_reason"' in printed and printed.endswith("True\n")


def test_the_help_of_bench_names_what_there_is():
    theirs = (run.MODES, models.SHAPES, run.CACHES, int8_store.GRANULARITIES)
    assert list(map(tuple, theirs)) == [bench.MODES, bench.SHAPES, bench.CACHES, bench.GRANULARITIES]
