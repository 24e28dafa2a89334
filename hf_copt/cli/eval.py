"""`hf-copt eval`."""

import argparse
from pathlib import Path

from hf_copt.cli.data_flags import add_data_flags, announce
from hf_copt.cli.flags import add_generation_flags, add_model_flags, given
from hf_copt.evaluation.runs.settings import METHODS

EXAMPLES = """After an interruption, the same command goes on where it stopped. With no --model and no --data, it
writes the report and the plot of a finished run again.

examples:
  hf-copt eval --model Qwen/Qwen3-1.7B --data problems.csv --out run
  hf-copt eval --out run --tau-a 0.2 0.4 0.8
  hf-copt eval --model Qwen/Qwen3-1.7B --data chats.jsonl --out chats --grader judge --group-by topic
  accelerate launch --multi_gpu -m hf_copt eval --model Qwen/Qwen3-8B --data openai/gsm8k --subset main --out gsm8k"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EXAMPLES
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the results and the report")
    parser.add_argument("--group-by", metavar="COLUMN", help="give the table for each value of this column too")
    add_model_flags(parser, required=False)
    add_data_flags(parser, required=False)
    group = parser.add_argument_group("methods")
    methods = f"of {', '.join(METHODS)} (default: all but agreement; always and copt run in any case)"
    group.add_argument("--methods", nargs="+", metavar="NAME", help=methods)
    alone = "think on nothing, and only compare how well the gates spot wrong drafts"
    group.add_argument("--drafts-only", action="store_const", const=True, help=alone)
    sweep = "thresholds to report, at no cost (default: several across the scores)"
    group.add_argument("--tau-a", nargs="+", type=float, metavar="X", help=sweep)
    group.add_argument("--tau-r", nargs="+", type=float, metavar="X", help="each value thinks once more")
    budgets = "for the method budget (default: a quarter of --max-new-tokens)"
    group.add_argument("--thinking-budgets", nargs="+", type=int, metavar="N", help=budgets)
    add_generation_flags(parser, without=("tau_a", "tau_r"))


def run(args: argparse.Namespace) -> None:
    # These import torch, which `--help` should not wait for.
    from hf_copt.evaluation.evaluating import evaluate
    from hf_copt.evaluation.reports.wording import summary_text
    from hf_copt.evaluation.runs.store import REPORT_FILE

    summary = evaluate(args.model, args.data, **given(args, "model", "data"))
    announce(f"{summary_text(summary)}\n\nReport: {Path(args.out) / REPORT_FILE}", args.device)
