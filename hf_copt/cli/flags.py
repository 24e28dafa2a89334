"""Flags that `ask`, `chat`, `eval` and `calibrate` share. Each is an argument of the Python function, by its name."""

import argparse
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from hf_copt.common.defaults import DEFAULT_MAX_NEW_TOKENS, DTYPES
from hf_copt.common.functions import load_function
from hf_copt.core.config import OPTIONS


def _plain(markdown: str) -> str:
    return re.sub(r'`"?|"`', "", markdown).replace("%", "%%")


def _summary(sentences: str) -> str:
    first = _plain(sentences.split(". ")[0].removesuffix("."))
    return first[0].lower() + first[1:]


# The arguments of `add_argument` for each option that has a flag. Its help is the first sentence of the option's.
COPT_FLAGS: dict[str, dict[str, Any]] = {
    name: {**option.values.flag, "help": _summary(option.help)}
    for name, option in OPTIONS.items()
    if option.values.flag is not None
}


class TemplateArgument(argparse.Action):
    """Collect `NAME=VALUE` pairs. `true`, `false`, `null` and whole numbers are read as in JSON."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, text: Any, _: Any = None
    ) -> None:
        name, equals, value = text.partition("=")
        if not name or not equals:
            parser.error(f"--template-arg takes NAME=VALUE, such as thinking=true, but got {text!r}")
        if re.fullmatch(r"true|false|null|0|-?[1-9]\d*", value, re.IGNORECASE):
            value = json.loads(value.lower())
        setattr(namespace, self.dest, {**(getattr(namespace, self.dest) or {}), name: value})


def add_model_flags(parser: argparse.ArgumentParser, required: bool = True) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", required=required, metavar="NAME|DIR", help="a Hub name or a folder")
    group.add_argument("--device", help="cpu, cuda, cuda:1, mps, ... (default: any accelerator, or else the CPU)")
    group.add_argument("--dtype", choices=DTYPES, help="default: the checkpoint's, or float32 where that is quicker")
    group.add_argument("--trust-remote-code", action="store_true", default=None, help="run the model's own code")
    group.add_argument("--system", metavar="TEXT", help="a system message")
    group.add_argument(
        "--template-arg",
        action=TemplateArgument,
        dest="template_args",
        metavar="NAME=VALUE",
        help="an argument of the chat template, beside enable_thinking=true; may be repeated",
    )


def add_generation_flags(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    """Sampling, the budget, and CopT's options other than those that the command defines in its own way."""
    group = parser.add_argument_group("generation (default: the model's own generation config)")
    budget = f"the budget for thinking and answer (default: {DEFAULT_MAX_NEW_TOKENS})"
    group.add_argument("--max-new-tokens", type=int, metavar="N", help=budget)
    group.add_argument("--temperature", type=float, metavar="X", help="0 is greedy")
    group.add_argument("--top-p", type=float, metavar="X", help="sample among the tokens with this much probability")
    group.add_argument("--top-k", type=int, metavar="N", help="sample among this many tokens")
    group.add_argument(
        "--min-p", type=float, metavar="X", help="drop tokens below this share of the best one's probability"
    )
    group.add_argument("--repetition-penalty", type=float, metavar="X", help="above 1, repeat tokens less")
    group.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add_copt_flags(parser, without)


def add_lookup_flag(parser: argparse.ArgumentParser) -> None:
    summary = "tokens of prompt lookup in each pass; 0 for none (default: 4 where that pays)"
    parser.add_argument("--prompt-lookup-num-tokens", type=int, metavar="N", help=summary)


def add_copt_flags(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    # Before Python 3.14 argparse takes -inf and -1e-3 for flags, and it has no public way to say otherwise.
    parser._negative_number_matcher = re.compile(r"-(\.?\d|inf)", re.IGNORECASE)
    group = parser.add_argument_group("CopT")
    for name, flag in COPT_FLAGS.items():
        if name not in without:
            default = f" (default: {_plain(OPTIONS[name].default_text)})"
            group.add_argument(f"--{name.replace('_', '-')}", **flag | {"help": flag["help"] + default})


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as plain text in UTF-8.") from error


def given(args: argparse.Namespace, *own: str) -> dict[str, Any]:
    """The flags that were set, as keyword arguments, less those that the command uses on its `own`."""
    flags = {
        name: value for name, value in vars(args).items() if value is not None and name not in ("command", "run", *own)
    }
    if ":" in flags.get("gate", ""):
        flags["gate"] = load_function(flags["gate"], "--gate", "draft")
    if flags.get("prompt_lookup_num_tokens") == 0:
        flags["prompt_lookup_num_tokens"] = None
    return flags
