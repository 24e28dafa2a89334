"""`hf-copt serve`."""

import argparse
import os

from hf_copt.cli.flags import COPT_FLAGS, add_copt_flags
from hf_copt.serving.server.launch import serve_command

EXAMPLES = """Every other flag goes to vLLM (see `vllm serve --help=all`), and comes after MODEL.

examples:
  hf-copt serve Qwen/Qwen3-8B --preset math500
  hf-copt serve Qwen/Qwen3-8B --preset calibration.json --tensor-parallel-size 2 --port 8000
  hf-copt serve HuggingFaceTB/SmolLM3-3B --gate mixed --think-share 0.3"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.allow_abbrev = EXAMPLES, False
    parser.set_defaults(vllm_flags=[])
    parser.add_argument("model", metavar="MODEL", help="a Hub name or a folder")
    parser.add_argument("--think-share", type=float, metavar="X", help="move tau_a so that this share of drafts fail")
    parser.add_argument(
        "--worker-extension",
        action=argparse.BooleanOptionalAction,
        help="allow kappa and adaptive, and make entropy exact (default: only if the server's own options need it)",
    )
    add_copt_flags(parser, without=["show_draft"])
    flag = COPT_FLAGS["show_draft"]
    parser.add_argument("--show-draft", choices=flag["choices"], help=f"{flag['help']} (default: never)")


def run(args: argparse.Namespace) -> None:
    options = {name: value for name in (*COPT_FLAGS, "think_share") if (value := getattr(args, name)) is not None}
    command, variables = serve_command(args.model, options, args.worker_extension, args.vllm_flags)
    os.execve(command[0], command, os.environ | variables)
