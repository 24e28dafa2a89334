"""`--help` shows the flags that most people need, and `--help-all` every one."""

import argparse
from typing import Any

_GENERATING = "--model --preset --system --max-new-tokens --temperature --gate --tau-a --device --dtype --json"
_MEASURING = "--model --data --limit --question-column --answer-column --grader --preset --max-new-tokens --backend"
# By command. Its required arguments are shown too, and any other flag only by --help-all.
COMMON_FLAGS = {
    "ask": f"{_GENERATING} --document",
    "chat": _GENERATING,
    "batch": "--limit --question-column --template --instruction --system --preset --max-new-tokens --temperature "
    "--backend --batch-size",
    "eval": f"{_MEASURING} --instruction --batch-size",
    "calibrate": f"{_MEASURING} --max-risk --think-share --run --log",
    "serve": "--preset --gate --tau-a --think-share --early-exit --hedge --max-thinking-tokens --audit --shadow --log",
    "bench": "--mode --model --random-weights --device --dtype --batch-size --repeats --gate --json",
    "recipe": "--private --preset --gate --tau-a --max-thinking-tokens",
}


class Parser(argparse.ArgumentParser):
    """The parser of a command, such as `hf-copt eval`, and of those below it."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, add_help=False, formatter_class=argparse.RawDescriptionHelpFormatter)
        common = "show the flags that most people need"
        self.add_argument("-h", "--help", action=_ShortHelp, nargs=0, default=argparse.SUPPRESS, help=common)
        self.add_argument("--help-all", action="help", help="show every flag")


class _ShortHelp(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        shown = {"--help", "--help-all", *COMMON_FLAGS[parser.prog.split()[1]].split()}
        for action in parser._actions:
            if action.option_strings and not action.required and shown.isdisjoint(action.option_strings):
                action.help = argparse.SUPPRESS
        parser.print_help()
        parser.exit()
