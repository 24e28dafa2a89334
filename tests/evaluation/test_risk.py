"""The choice of options, on made-up runs whose true risk is known."""

import numpy as np
import pytest

from hf_copt.core.gates import GATES
from hf_copt.evaluation.calibration.choosing import choose_by_risk
from hf_copt.evaluation.measures.outcomes import Table

# The chance that each threshold of `early_exit` loses an answer, and what its thinking costs.
EXITS = {0.2: (0.12, 20), 0.35: (0.11, 30), 0.5: (0.11, 40), 0.8: (0.02, 60)}


def attempt(tokens, correct=True):
    return {"tokens": tokens, "correct": correct, "completed": True}


def row(scores, right, length=10, running=(), exits=()):
    draft = attempt(length + 1, right)
    attempts = {"draft": draft, "copt": draft, "always": attempt(100), **dict(exits)}
    known = {"gate": "logprob", "verdict": "score", "always_accepted": False, "drafts_agree": None, "skip_tokens": 0}
    return known | {"scores": scores, "draft_tokens": length, "running_scores": running, "attempts": attempts}


def choose(rows, exits=(), copt=None, gate=None):
    settings = {"model": "m", "prompts": len(rows), "standard": "answers", "grader": "exact", "tau_r": [None]}
    run = {
        "settings": settings | {"copt": copt or {}, "generation": {}},
        "in_force": {"show_draft": "never", "exits": list(exits), "options": copt or {}},
    }
    return choose_by_risk(Table(rows, run), run, gate, 0.1, 0.9, "tokens")


def test_the_bound_holds_when_the_gate_is_chosen():
    # All five gates are blind, so the one that looks best is the luckiest. A draft is overturned with chance 0.2, and
    # a threshold t accepts a share t: its true risk is 0.2 t.
    rng, risks = np.random.default_rng(0), []
    for _ in range(60):
        rows = [row(dict(zip(GATES, draws, strict=False)), draws[-1] > 0.2) for draws in rng.random((150, 6)).tolist()]
        policy, calibration = choose(rows)
        risks.append(0.2 * np.clip(policy.tau_a, 0, 1))
    assert len(calibration["risk"]["gates_tested"]) == len(GATES)
    assert np.mean(np.array(risks) > 0.1) <= 0.1
    assert np.mean(risks) > 0.05  # Rejecting every draft would be safe too.


def test_the_bound_covers_answers_lost_to_an_early_exit():
    # Drafts are long, so the cheap exits tempt. Each is a little over the limit, and may look safe by luck.
    rng, risks, exits = np.random.default_rng(0), [], []
    for _ in range(60):
        rows = []
        for score, luck, *draws in rng.random((150, 6)).tolist():
            after = {
                f"exit {at}": attempt(EXITS[at][1], draw > EXITS[at][0]) for at, draw in zip(EXITS, draws, strict=True)
            }
            rows.append(row({"logprob": score}, luck > 0.2, length=50, exits=after))
        policy, _ = choose(rows, EXITS)
        accepted = np.clip(policy.tau_a, 0, 1)
        risks.append(0.2 * accepted + (1 - accepted) * EXITS.get(policy.early_exit, [0])[0])
        exits.append((policy.early_exit, policy.draft))
    assert np.mean(np.array(risks) > 0.1) <= 0.1
    assert exits.count((0.8, False)) > 30


@pytest.mark.parametrize("gate", ["kappa", "logprob"])
@pytest.mark.parametrize("fixed", [{}, {"give_up": 9.0, "draft_max_new_tokens": 999}])
def test_lost_drafts_are_given_up_by_running_score_and_under_kappa_by_length(fixed, gate):
    low, high = (dict.fromkeys(("kappa", "logprob"), score) for score in (0.1, 0.9))
    good = [row(low, True, 20 + at % 20, [(16, 0.2)]) for at in range(100)]
    rambling = [row(high, False, 300, [(16, 0.2)])] * 50
    doubtful = [row(high, False, 35, [(16, 0.8)])] * 50
    policy, calibration = choose(good + rambling + doubtful, copt=fixed, gate=gate)
    limits = {name: calibration.get(name) for name in ("give_up", "draft_max_new_tokens")}
    assert limits == (fixed or {"give_up": 0.5, "draft_max_new_tokens": 40 if gate == "kappa" else None})
    assert (0.1 <= policy.tau_a < 0.9, calibration["expected"]["accepted"]) == (True, 0.5)
