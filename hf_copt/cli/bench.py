"""`hf-copt bench`."""

import argparse
import json
from pathlib import Path
from typing import Any

from hf_copt.cli.flags import given, read_text
from hf_copt.common.defaults import DTYPES
from hf_copt.common.terminal import printable
from hf_copt.core.gates import GATES

# The modules that define these import torch. A test keeps the two in step.
MODES = ("decode", "batches", "growth", "prefix", "chat", "questions", "document", "lookup", "int8", "vllm")
SHAPES = ("dense", "hybrid", "sliding", "wide-vocabulary", "qwen3-8b")
CACHES = ("dynamic", "static", "int8")
GRANULARITIES = ("token", "head", "channel")

EXAMPLES = """examples:
  hf-copt bench --batch-size 8
  hf-copt bench --model qwen3-8b --random-weights --device cuda --cache static --stock-cache static
  hf-copt bench --mode batches
  hf-copt bench --mode growth --batch-size 32
  hf-copt bench --mode lookup --model HuggingFaceTB/SmolLM3-3B --gate mixed
  hf-copt bench --mode prefix --batch-size 8 --system-tokens 600
  hf-copt bench --mode chat --turns 5
  hf-copt bench --mode questions --document-tokens 8000
  hf-copt bench --mode document --document-tokens 8000 --window-size 512 --trials 2
  hf-copt bench --mode int8 --text book.txt
  hf-copt bench --mode vllm --gate logprob --engine-args '{"max_model_len": 512}'"""

_COUNTS = {
    "batch_size": "decode: rows in the batch (1); batches, growth, prefix: the same (8); vllm: requests (16)",
    "prompts": "batches, growth: how many (256)",
    "shorten": "batches, growth: divide the recorded lengths of questions and replies by this (8)",
    "new_tokens": "decode, vllm: steps after the skip marker (192); lookup: the budget (1024)",
    "draft_cap": "decode, vllm: the drafts' mean length; a chunk is a quarter of it (64)",
    "context": "decode: tokens in each prompt (a short question); int8: tokens in the cache (2048)",
    "repeats": "decode, prefix, chat, questions, int8, vllm: timed runs of each method (3)",
    "system_tokens": "prefix, chat: the system message's length (600)",
    "turns": "chat: its length; the last turn is timed (5)",
    "document_tokens": "document: its length (2048); questions: the same (8000)",
    "window_size": "document: tokens in a window (256); questions: the same (512)",
    "window_overlap": "document, questions: tokens that neighbouring windows share (0)",
    "keep_windows": "document: windows to keep (1); questions: the same (3)",
    "capacity": "document: tokens to keep of each window (all)",
    "trials": "document: how many documents (8); lookup: how many questions (3)",
    "truncate_to": "document: tokens of it in the truncated prompt (as many as the kept windows hold)",
    "guesses": "lookup: tokens guessed in a pass (4)",
    "recent_window": "int8: tokens at full precision (128)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EXAMPLES
    parser.add_argument("--mode", choices=MODES, default="decode", help="what to measure (decode)")
    parser.add_argument("--model", help="a Hub name or a folder")
    parser.add_argument(
        "--random-weights",
        action="store_true",
        help=f"use only the config of --model, which may then also be a config.json or one of: {', '.join(SHAPES)}",
    )
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1, ... (auto)")
    parser.add_argument("--dtype", choices=DTYPES, default="auto", help="that of the weights (auto)")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    for name, summary in _COUNTS.items():
        parser.add_argument("--" + name.replace("_", "-"), type=int, metavar="N", help=summary)
    switch: dict[str, Any] = {"action": "store_true", "default": None}
    parser.add_argument("--greedy", **switch, help="decode, vllm: choose greedily instead of sampling")
    parser.add_argument("--even-drafts", **switch, help="decode: cut all drafts at one length, unscored")
    parser.add_argument("--score-draft", **switch, help="decode: score even drafts too, as uneven ones are")
    parser.add_argument("--straddle", **switch, help="document: hide each key across the end of a window")
    parser.add_argument("--cache", choices=CACHES, help="decode: CopT's cache (dynamic)")
    parser.add_argument("--stock-cache", choices=CACHES, help="decode: stock generate's cache (dynamic)")
    parser.add_argument("--baselines", action=argparse.BooleanOptionalAction, help="document: run stock generate too")
    parser.add_argument("--granularity", choices=GRANULARITIES, help="int8: what shares a scale (token)")
    parser.add_argument("--gate", choices=GATES, help="lookup, vllm: the draft's score (kappa)")
    parser.add_argument("--tau-a", type=float, metavar="X", help="batches, growth: for the recorded scores (0.3)")
    parser.add_argument("--show-draft", choices=("never", "adaptive"), help="vllm: while thinking (never)")
    parser.add_argument("--think-share", type=float, metavar="X", help="vllm: the share of drafts rejected (0.5)")
    parser.add_argument("--engine-args", type=json.loads, metavar="JSON", help="vllm: more arguments of vllm.LLM")
    parser.add_argument("--text", type=Path, metavar="FILE", help="document, int8: UTF-8 prose to use")


def run(args: argparse.Namespace) -> None:
    from hf_copt.benchmarks.run import bench

    settings = given(args, "json", "text")
    if args.text is not None:
        settings["text"] = read_text(args.text)
    report = bench(**settings)
    print(json.dumps(report, indent=2) if args.json else printable(_as_text(report)))


def _as_text(report: dict[str, dict[str, Any]]) -> str:
    def show(value: Any) -> str:
        if isinstance(value, dict):
            return f"{show(value['median'])}  ({show(value['min'])} to {show(value['max'])})"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    lines = []
    for section, entries in report.items():
        lines.append(section.replace("_", " "))
        lines += [f"  {name.replace('_', ' '):22}{show(value)}" for name, value in entries.items() if value is not None]
    return "\n".join([*lines, "Figures with a range are the median of the runs, then the least and the greatest."])
