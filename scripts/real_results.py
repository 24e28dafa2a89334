"""The evaluation behind docs/results.md. It takes hours on two cores, and goes on where it stopped.

    python scripts/real_results.py gsm8k_test.jsonl OUT

The file is `grade_school_math/data/test.jsonl` of github.com/openai/grade-school-math.
"""

import json
import sys
import time
from pathlib import Path

import smollm3

import hf_copt
from hf_copt.evaluation.running import timing

# Earlier rows chose the gate and its threshold.
THINKING_ROWS, DRAFT_ROWS = slice(400, 460), slice(460, 500)
SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
OPTIONS = {
    "preset": "auto",
    "instruction": "Please reason step by step, and put your final answer within \\boxed{}.",
    "max_thinking_tokens": 2048,
    "max_new_tokens": 3072,
    **SAMPLING,
}


def evaluate(data: Path, out: Path) -> None:
    rows = [json.loads(line) for line in data.read_text(encoding="utf-8").splitlines()]
    model, tokenizer = smollm3.load()
    timing.clock = time.process_time  # other work may share the machine for some of these hours
    shared = {"tokenizer": tokenizer, **OPTIONS}
    hf_copt.evaluate(model, rows[THINKING_ROWS], out / "thinking", methods=[], batch_size=30, **shared)
    hf_copt.evaluate(model, rows[DRAFT_ROWS], out / "drafts", drafts_only=True, batch_size=40, **shared)


if __name__ == "__main__":
    evaluate(*map(Path, sys.argv[1:]))
