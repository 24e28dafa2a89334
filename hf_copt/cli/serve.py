"""`hf-copt serve`."""

import argparse
import os
from functools import cache
from typing import Any

from hf_copt.cli.flags import COPT_FLAGS, add_copt_flags
from hf_copt.evaluation.graders.grader import Grader, Pair

EXAMPLES = """Every other flag goes to vLLM (see `vllm serve --help=all`), and comes after MODEL.

examples:
  hf-copt serve HuggingFaceTB/SmolLM3-3B --preset fast
  hf-copt serve Qwen/Qwen3-8B --preset fast --shadow --log shadow.jsonl
  hf-copt serve Qwen/Qwen3-8B --preset calibration.json --audit 0.05"""

_grader = cache(Grader)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.allow_abbrev = EXAMPLES, False
    parser.set_defaults(vllm_flags=[])
    parser.add_argument("model", metavar="MODEL", help="a Hub name or a folder")
    parser.add_argument("--think-share", type=float, metavar="X", help="move tau_a so that this share of drafts fail")
    parser.add_argument(
        "--worker-extension",
        action=argparse.BooleanOptionalAction,
        help="allow kappa and adaptive, and make entropy exact (default: if the options or a calibration need it)",
    )
    add_copt_flags(parser, without=["show_draft"])
    flag = COPT_FLAGS["show_draft"]
    parser.add_argument("--show-draft", choices=flag["choices"], help=f"{flag['help']} (default: never)")
    group = parser.add_argument_group("auditing")
    group.add_argument("--audit", type=float, metavar="X", help="compare this share of drafts with whole thinking")
    group.add_argument("--shadow", action="store_true", help="give clients ordinary thinking, and only score drafts")
    group.add_argument("--log", metavar="FILE", help="append records for `calibrate --log`, with some replies' texts")
    graders = "judge (the served model; default), math, choice, exact, or a function of (reply, answer) as FILE.py:NAME"
    group.add_argument("--grader", metavar="NAME", help=graders)
    group.add_argument("--answer-regex", metavar="REGEX", help="compare only its last match, or that match's group")


def run(args: argparse.Namespace) -> None:
    from hf_copt.serving.server.launch import serve_command

    options = {name: value for name in (*COPT_FLAGS, "think_share") if (value := getattr(args, name)) is not None}
    command, variables = serve_command(args.model, options, args.worker_extension, args.vllm_flags, _auditing(args))
    os.execve(command[0], command, os.environ | variables)


def compare(grader: str, answer_regex: str | None, question: str, reply: str, standard: str) -> bool | str | None:
    """The server's audit calls this by name, so that serving need not import evaluation. See `Auditor`."""
    from hf_copt.evaluation.graders.judge import judge_prompt

    verdict = _grader(grader, answer_regex).verdict(Pair(reply, standard, False, question=question))
    return judge_prompt(question, verdict) if isinstance(verdict, Pair) else verdict


def _auditing(args: argparse.Namespace) -> dict[str, Any]:
    if args.audit is not None and not 0 < args.audit <= 1:
        raise ValueError(f"--audit is {args.audit:g}. Give a share above 0 and up to 1: 0.05 is 5%.")
    if (args.grader or args.answer_regex) and not (args.audit or args.shadow):
        raise ValueError("--grader and --answer-regex have no effect without --audit or --shadow. Add one of those.")
    grader = "judge" if args.grader in (None, "auto") else args.grader
    _grader(grader, args.answer_regex)  # so that a mistake shows before the weights load
    given = {name: getattr(args, name) for name in ("audit", "shadow", "log", "answer_regex")}
    return given | {"grader": grader, "compare": f"{__name__}:{compare.__name__}"}
