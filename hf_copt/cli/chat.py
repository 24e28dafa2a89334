"""`hf-copt chat`."""

import argparse
import importlib
import importlib.util
import sys
from collections.abc import Iterator

from hf_copt.cli.flags import add_generation_flags, add_lookup_flag, add_model_flags, given

EXAMPLES = """Each line is one turn. /exit, Ctrl-D or Ctrl-C ends the chat.

examples:
  hf-copt chat --model Qwen/Qwen3-1.7B --preset fast
  hf-copt chat --model Qwen/Qwen3-1.7B --json < turns.txt"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EXAMPLES
    parser.add_argument("--json", action="store_true", help="print only the traces, one line of JSON a turn")
    parser.add_argument("--no-prompt-cache", action="store_true", help="save memory: read the whole chat at each turn")
    add_lookup_flag(parser)
    add_model_flags(parser)
    add_generation_flags(parser)


def run(args: argparse.Namespace) -> None:
    from hf_copt.api.interactive.ask import chat

    options = given(args, "json", "no_prompt_cache")
    if args.no_prompt_cache:
        options["prompt_cache"] = None
    for trace in chat(_typed_lines(), show=not args.json, **options):
        print(trace.to_json() if args.json else "", flush=True)


def _typed_lines() -> Iterator[str]:
    if sys.stdin.isatty():
        print("Type a message. /exit or Ctrl-D ends the chat.", file=sys.stderr)
    prompt = "> " if sys.stdin.isatty() and sys.stdout.isatty() else ""
    if prompt and importlib.util.find_spec("readline"):
        importlib.import_module("readline")  # Gives `input` line editing and history.
    while True:
        try:
            line = input(prompt).strip()
        except EOFError:
            print(end="\n" if prompt else "")
            return
        if line in ("/exit", "/quit"):
            return
        if line:
            yield line
