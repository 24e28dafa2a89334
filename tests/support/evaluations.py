"""Small runs of `evaluate` on the test-bed models."""

import json
from dataclasses import replace

from testbed import load, sums

import hf_copt
from hf_copt.evaluation.measures.outcomes import Table
from hf_copt.evaluation.runs.store import RunFolder

ROWS = [{"question": question, "answer": total} for question, total in sums(8, seed=3)]
QUESTIONS = [row["question"] for row in ROWS]
OPTIONS = {"grader": "exact", "tau_r": 0.003, "max_new_tokens": 160, "batch_size": 4, "progress": False}


def evaluate(out, name="qwen3", rows=ROWS, **options):
    model, tokenizer = load(name)
    return hf_copt.evaluate(model, rows, out, tokenizer=tokenizer, **OPTIONS | options)


def results(out):
    """The stored rows without their times, and with scores rounded."""

    def tidy(fields):
        return {key: value for key, value in fields.items() if not key.endswith("seconds")}

    lines = (out / "results.jsonl").read_text().splitlines()
    return [json.loads(line, object_hook=tidy, parse_float=lambda text: round(float(text), 2)) for line in lines]


def table_of(out):
    folder = RunFolder(out)
    return Table(folder.rows(), folder.description())


def copt(table, **options):
    """What the run's table says that `generate` gives with these options in place of those in force."""
    return table.copt(replace(table.policy, **options))
