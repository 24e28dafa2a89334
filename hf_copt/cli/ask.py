"""`hf-copt ask`."""

import argparse
import sys
from pathlib import Path
from unicodedata import normalize

from hf_copt.cli.flags import add_generation_flags, add_lookup_flag, add_model_flags, given, read_text
from hf_copt.common.defaults import DEFAULT_WINDOW_SIZE
from hf_copt.core.window_config import DEFAULT_OVERLAP

EXAMPLES = """examples:
  hf-copt ask "Tom has 5 apples and eats 2. How many are left?" --model HuggingFaceTB/SmolLM3-3B --preset fast
  hf-copt ask - --model Qwen/Qwen3-1.7B --preset calibration.json --json < question.txt
  hf-copt ask "When does the lease end?" --model Qwen/Qwen3-1.7B --document lease.txt"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EXAMPLES
    parser.add_argument("question", help="the question, or - to read it from standard input")
    parser.add_argument("--json", action="store_true", help="print only the trace, as JSON")
    add_lookup_flag(parser)
    add_model_flags(parser)
    add_generation_flags(parser)
    group = parser.add_argument_group("a document", "It is read whole if it fits the model, and otherwise in windows.")
    group.add_argument("--document", type=Path, metavar="FILE", help="UTF-8 text that the question is about")
    group.add_argument("--window-size", type=int, metavar="N", help=f"tokens in a window ({DEFAULT_WINDOW_SIZE})")
    group.add_argument("--window-overlap", type=int, metavar="N", help=f"tokens that windows share ({DEFAULT_OVERLAP})")
    group.add_argument("--keep-windows", type=int, metavar="N", help="how many windows to answer from (3)")
    group.add_argument("--capacity", type=int, metavar="N", help="tokens to keep of each window (all)")
    group.add_argument("--eviction", choices=("window", "stage"), help="when --capacity is applied (window)")
    group.add_argument("--rank-tokens", type=int, metavar="N", help="rank by the prompt's last N tokens (the question)")


def run(args: argparse.Namespace) -> None:
    from hf_copt.api.interactive.ask import ask

    # Some systems save an accent apart from its letter, and many tokenizers would then see another word.
    question = normalize("NFC", sys.stdin.read().lstrip("\ufeff").strip() if args.question == "-" else args.question)
    document = None if args.document is None else normalize("NFC", read_text(args.document))
    trace = ask(question, show=not args.json, document=document, **given(args, "question", "json", "document"))
    if args.json:
        print(trace.to_json())
