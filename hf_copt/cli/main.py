"""Parse the command line and run one subcommand."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from hf_copt.cli.help import Parser
from hf_copt.common.notices import show_warnings_plainly
from hf_copt.common.terminal import printable

# Each names a module of this package with `add_arguments(parser)` and `run(args)`, which may return an exit status.
# Only `run` imports torch, so that help is quick.
COMMANDS = {
    "ask": "answer one question, showing the draft, the verdict and the thinking",
    "chat": "hold a conversation",
    "batch": "answer every prompt in a file, and go on after an interruption",
    "eval": "compare CopT with thinking always, never, or by other gates, on your prompts",
    "calibrate": "choose the gate and tau_a for your prompts, by a bound on the risk or a share that thinks",
    "serve": "start vLLM's server, with CopT behind its chat, responses and messages routes",
    "bench": "time CopT against stock generate or plain vLLM",
    "recipe": "build a self-contained Hub recipe, upload it, or attach it to a model",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run `hf-copt` with `argv`, and return its exit status."""
    return run(parse(list(sys.argv[1:] if argv is None else argv)))


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="hf-copt", description="Draft first, think only when needed.")
    parser.add_argument("--help-all", action="help", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True, parser_class=Parser)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            module = importlib.import_module(f"hf_copt.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args, others = parser.parse_known_args(argv)
    if "vllm_flags" in args:
        args.vllm_flags = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    return args


def run(args: argparse.Namespace) -> int:
    show_warnings_plainly(f"hf-copt {args.command}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may write what the locale cannot spell.
    try:
        return args.run(args) or 0
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(printable(f"hf-copt {args.command}: error: {error}"), file=sys.stderr)
        return 2
