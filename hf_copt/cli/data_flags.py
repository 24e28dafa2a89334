"""Flags that `batch`, `eval` and `calibrate` share."""

import argparse
import json

from hf_copt.common.defaults import DEFAULT_BATCH_SIZES
from hf_copt.common.terminal import printable
from hf_copt.evaluation.data.choices import CHOICE_NUMBERS
from hf_copt.evaluation.graders.grader import GRADERS


def add_data_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    """Those of a command that grades."""
    add_reading_flags(parser, required)
    _add_grading_flags(parser)
    add_running_flags(parser)


def add_reading_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    group = parser.add_argument_group("data")
    kinds = "a .jsonl, .json, .csv, .tsv, .parquet or .txt file, or a Hub data set"
    group.add_argument("--data", required=required, metavar="FILE|NAME", help=kinds)
    group.add_argument("--split", metavar="NAME", help="of a Hub data set (default: its only split, or test)")
    group.add_argument("--subset", metavar="NAME", help="of a Hub data set")
    group.add_argument("--limit", type=int, metavar="N", help="use the first N rows")
    group.add_argument("--question-column", metavar="NAME", help="questions or chats; a.b is the field b of a")
    group.add_argument("--template", metavar="TEXT", help='join columns into the question: "{Body} {Question}"')
    group.add_argument("--answer-column", metavar="NAME", help="expected answers, or logged replies")
    group.add_argument("--choices-column", metavar="NAME", help="lists of choices, which are added to the question")
    group.add_argument("--choice-numbers", choices=CHOICE_NUMBERS, help="what a number means as a choice's answer")
    group.add_argument(
        "--ignore-answers", action="store_const", const=True, help="grade against the model's own thinking"
    )
    group.add_argument("--instruction", metavar="TEXT", help="added after each question")


def _add_grading_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("grading")
    function = "or FILE.py:NAME or MODULE:NAME, a function of (reply, answer) or (reply, answer, row)"
    group.add_argument("--grader", metavar="NAME", help=f"{', '.join(GRADERS)} (default: auto), {function}")
    judge = "the model that compares free text, for --grader judge or auto (default: the one that is evaluated)"
    group.add_argument("--judge-model", metavar="NAME|DIR", help=judge)
    group.add_argument("--answer-regex", metavar="REGEX", help="grade only its last match, or that match's group")
    gates = "the gates that score each draft beside the one in force (default: all but kappa)"
    group.add_argument("--gates", nargs="+", metavar="NAME", help=gates)


def add_running_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running")
    group.add_argument("--backend", choices=DEFAULT_BATCH_SIZES, help="what runs the model (default: transformers)")
    group.add_argument("--engine-args", type=json.loads, metavar="JSON", help="for vllm: more arguments of vllm.LLM")
    slots = "prompts that run at a time; halves when memory runs out (default: {transformers}; with vllm, {vllm})"
    group.add_argument("--batch-size", type=int, metavar="N", help=slots.format(**DEFAULT_BATCH_SIZES))
    group.add_argument("--no-progress", action="store_const", const=False, dest="progress", help="print results only")


def announce(text: str, device: str | None) -> None:
    """Print `text` once, however many processes were launched."""
    from hf_copt.evaluation.runs.workers import Workers  # It imports torch, which --help does without.

    if Workers.join(device or "auto").leads:
        print(printable(text))
