"""Time stock `generate` and preset="fast" in turns, on a dozen prompts of results.py. The same command resumes.

Both are greedy, so a prompt that CopT thinks about gets the same thought on both sides, but for rounding.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from results import Row, grade, load, model_flags, prompts
from transformers import AutoTokenizer

PROMPTS, MAX_NEW_TOKENS = 12, 2048
TASKS = ("GSM8K", "StrategyQA", "ARC-Challenge")
SIDES: dict[str, dict[str, Any]] = {"stock": {}, "fast": {"custom_generate": "copt", "preset": "fast"}}


def timed(model: Any, tokenizer: Any, row: Row, side: str, budget: int) -> dict[str, Any]:
    chat = [{"role": "user", "content": row["question"]}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
    start = time.perf_counter()
    # SmolLM3's config switches the cache off, which would be unfair to stock `generate`.
    output = model.generate(**inputs, do_sample=False, use_cache=True, max_new_tokens=budget, **SIDES[side])
    tokens, seconds = output[0, inputs["input_ids"].shape[1] :].tolist(), time.perf_counter() - start
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    answer = text.rpartition("</think>")[2].strip()
    right = "<think>" not in answer and grade(answer, row["answer"], row)
    return {"seconds": seconds, "tokens": len(tokens), "right": right, "text": text}


def compare(model: Any, tokenizer: Any, rows: list[Row], out: Path) -> None:
    done = len(out.read_bytes().splitlines()) if out.exists() else 0
    for side in SIDES:  # The first call reads the weights from the disk.
        timed(model, tokenizer, rows[0], side, 4)
    for index, row in list(enumerate(rows))[done:]:
        sides = {side: timed(model, tokenizer, row, side, MAX_NEW_TOKENS) for side in sorted(SIDES, reverse=index % 2)}
        with out.open("a") as file:
            print(json.dumps({"index": index, "task": row["task"], **sides}), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a file for one line of JSON for each prompt")
    model_flags(parser)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rows = [row for row in prompts(args.data) if row["task"] in TASKS]
    compare(load(args.model, args.eight_bit), tokenizer, rows[:PROMPTS], args.out)
