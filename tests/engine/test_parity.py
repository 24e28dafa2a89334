"""The outputs that the CopT authors' code gave on the same models and questions."""

import json
from itertools import groupby

import pytest
from slow_reference import assert_close
from testbed import MODELS, load, run

CASES = [json.loads(line) for line in (MODELS / "cases.jsonl").read_text().splitlines()]
GROUPS = [list(group) for _, group in groupby(CASES, lambda case: (case["model"], case["options"]))]


@pytest.mark.parametrize("cases", GROUPS, ids=lambda cases: cases[0]["model"])
def test_tokens_and_scores_match_the_recorded_ones(cases):
    name = cases[0]["model"]
    traces = run(name, [case["question"] for case in cases], ensure_answer=False, **cases[0]["options"]).traces
    for case, trace in zip(cases, traces, strict=True):
        assert trace.raw_ids == case["raw_ids"]
        want = case["kappa_r"]
        if case["raw_ids"][-1] != load(name)[1].eos_token_id and len(want) == len(trace.kappa_r) + 1:
            want = want[:-1]  # nothing follows a chunk that the budget ends, so it is not scored
        assert_close([trace.kappa_a, *trace.kappa_r], [case["kappa_a"], *want])
