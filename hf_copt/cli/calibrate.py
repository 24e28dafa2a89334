"""`hf-copt calibrate`."""

import argparse

from hf_copt.cli.data_flags import add_data_flags, announce
from hf_copt.cli.flags import add_generation_flags, add_model_flags, given
from hf_copt.common.defaults import COSTS, DEFAULT_CONFIDENCE, DEFAULT_MAX_RISK

EXAMPLES = """The data needs no answers: without them, the model's own thinking is the standard.

examples:
  hf-copt calibrate --model Qwen/Qwen3-1.7B --data prompts.txt --max-risk 0.02 --out calibration.json
  hf-copt calibrate --model Qwen/Qwen3-1.7B --data prompts.txt --think-share 0.3 --out calibration.json
  hf-copt calibrate --run run --max-risk 0.05 --out calibration.json
  hf-copt calibrate --log requests.jsonl --max-risk 0.05 --out calibration.json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EXAMPLES
    parser.add_argument("--out", required=True, metavar="FILE.json", help="the file to write, for --preset")
    risk = f"the share of prompts that may lose the answer of always thinking (default: {DEFAULT_MAX_RISK})"
    parser.add_argument("--max-risk", type=float, metavar="X", help=risk)
    parser.add_argument("--confidence", type=float, metavar="X", help=f"of that bound (default: {DEFAULT_CONFIDENCE})")
    parser.add_argument("--minimise", choices=COSTS, help="the cost to keep lowest within the risk (default: tokens)")
    share = "instead of bounding a risk, think on this share of the prompts; it only drafts, and grades nothing"
    parser.add_argument("--think-share", type=float, metavar="X", help=share)
    folder = "where the replies are kept (default: FILE-run); without --model and --data, a finished eval to reuse"
    parser.add_argument("--run", dest="folder", metavar="DIR", help=folder)
    parser.add_argument("--log", metavar="FILE", help="calibrate from the file of `hf-copt serve --log`, with no model")
    parser.add_argument("--tau-r", nargs="+", type=float, metavar="X", help="values to compare; several need answers")
    add_model_flags(parser, required=False)
    add_data_flags(parser, required=False)
    add_generation_flags(parser, without=("tau_a", "tau_r"))


def run(args: argparse.Namespace) -> None:
    # These import torch, which `--help` should not wait for.
    from hf_copt.evaluation.calibrating import calibrate
    from hf_copt.evaluation.reports.wording import calibration_text

    calibration = calibrate(run=args.folder, **given(args, "folder"))
    usage = f" Use it as --preset {args.out}, or preset={args.out!r} in generate()."
    usage = usage if "think_share" in calibration or calibration["recommended"]["method"] == "copt" else ""
    announce(f"{calibration_text(calibration)}\n\nWrote {args.out}.{usage}", args.device)
