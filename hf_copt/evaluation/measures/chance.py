"""Set a gate, and CopT as a whole, against the toss of a coin."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from hf_copt.evaluation.measures.outcomes import Drafts, Outcomes
from hf_copt.evaluation.measures.statistics import Flags, auc, paired_difference, proportion, ratio, saving

# A gate whose AUC is surely below this, and not surely above a coin's, is called chance. Any other needs more prompts.
USEFUL_AUC = 0.7
# For the interval of the gain that is kept: a prompt that thinking mends and one that it spoils, each taken and not.
_PADDING = ((1, 1), (0, 1), (-1, -1), (0, -1))


def rate_gates(drafts: Drafts, suspicion: dict[str, Any], rows: Flags | slice = slice(None)) -> dict[str, Any]:
    """Each gate's `auc` for a wrong draft, over the drafts that ended, and its verdict in `against_chance`.

    A verdict is `"better"`, `"chance"` or `"unsure"`. The best of several coins looks like a good gate, so the test
    for `"better"` (Mann and Whitney's, one-sided) shares its 2.5% of error among all the gates that scored the run.
    """
    draft = drafts.draft.among(rows)
    wrong = ~draft.correct[draft.completed]
    areas = {gate: auc(scores[rows][draft.completed], wrong) for gate, scores in suspicion.items()}
    pairs = max(1, int(wrong.sum()) * int((~wrong).sum()))
    luck = NormalDist(0.5, math.sqrt((len(wrong) + 1) / 12 / pairs)).inv_cdf(1 - 0.025 / len(drafts.scores))
    verdicts = dict.fromkeys(areas, "unsure")
    for gate, area in areas.items():
        if area and area["value"] > luck and area["low"] > 0.5:
            verdicts[gate] = "better"
        elif area and area["high"] < USEFUL_AUC:
            verdicts[gate] = "chance"
    return {
        "drafts": len(wrong),
        "wrong": int(wrong.sum()),
        "unreadable": int(draft.unreadable[draft.completed].sum()),
        "auc": areas,
        "against_chance": verdicts,
    }


def random_choice(copt: Outcomes, draft: Outcomes, always: Outcomes) -> dict[str, Any]:
    """What to expect if a coin sends each prompt to its draft or to thinking, and spends as many tokens as `copt`.

    Such a coin keeps the same share of thinking's gain over the drafts as it spends of thinking's extra tokens. CopT's
    two shares are `gain_kept` and `extra_tokens`. Either is `None` where thinking and the drafts do not clearly differ.
    """
    extra, spent = always.tokens - draft.tokens, copt.tokens - draft.tokens
    thinks = float(np.clip(spent.sum() / extra.sum(), 0, 1)) if extra.sum() > 0 else 1.0
    gains, kept = (each.correct.astype(np.float64) - draft.correct for each in (always, copt))
    tokens, loss = draft.tokens + thinks * extra, paired_difference(draft.correct, always.correct)
    return {
        "accuracy": proportion(draft.correct + thinks * gains),
        "accuracy_difference": {end: (1 - thinks) * loss[end] + 0.0 for end in ("value", "low", "high")},
        "token_saving": saving(tokens, always.tokens),
        "tokens": float(tokens.mean()),
        "accepted": 1 - thinks,
        "thinking_gain": paired_difference(always.correct, draft.correct),
        "gain_kept": ratio(kept, gains, _PADDING),
        "extra_tokens": ratio(spent, extra),
    }
