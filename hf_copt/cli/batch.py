"""`hf-copt batch`."""

import argparse

from hf_copt.cli.data_flags import add_reading_flags, add_running_flags, announce
from hf_copt.cli.flags import add_generation_flags, add_model_flags, given

EXAMPLES = """After an interruption, the same command goes on where it stopped. The exit status is 1 if any prompt
could not run; its line then has an `error`.

examples:
  hf-copt batch --model Qwen/Qwen3-1.7B --preset fast --data prompts.csv --out replies.jsonl
  hf-copt batch --model Qwen/Qwen3-8B --preset fast --data chats.jsonl --out replies.jsonl --backend vllm
  accelerate launch --multi_gpu -m hf_copt batch --model Qwen/Qwen3-8B --data chats.jsonl --out replies.jsonl"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EXAMPLES
    parser.add_argument("--out", required=True, metavar="FILE.jsonl", help="it gets a line as each prompt finishes")
    add_model_flags(parser)
    add_reading_flags(parser, required=True)
    add_running_flags(parser)
    add_generation_flags(parser)


def run(args: argparse.Namespace) -> int:
    from hf_copt.batching.job import batch
    from hf_copt.batching.summary import summary_text

    summary = batch(**given(args))
    announce(f"{summary_text(summary)}\n\nReplies: {args.out}", args.device)
    return 1 if summary["errors"] else 0
