"""Find the cheapest method that is as good: CopT, thinking off, a fixed thinking budget, or always thinking."""

from collections.abc import Mapping
from typing import Any

from hf_copt.evaluation.measures.outcomes import Outcomes, Table
from hf_copt.evaluation.measures.statistics import Estimate, paired_difference, saving
from hf_copt.evaluation.runs.policy import budget_key

# The margin is the risk that was allowed, but never wider than this. A small run can bound only a large risk, and
# that must not make it easier to be "as good".
MAX_MARGIN = 0.05
STANDINGS = ("as good", "unsure", "seems worse", "worse")


def standing(difference: Estimate, margin: float) -> str:
    """One of `STANDINGS`. To be as good, the whole interval must lie above the margin, so few prompts never do it."""
    if difference["high"] < 0:
        return "worse"
    if difference["low"] >= -margin:
        return "as good"
    return "unsure" if difference["value"] >= -margin else "seems worse"


def recommend(
    table: Table, settings: Mapping[str, Any], copt: Outcomes | None, cost: str, max_risk: float
) -> dict[str, Any]:
    """The `recommended` method, and the `rivals` to CopT that the run measured, the cheapest first.

    CopT leads if it surely saves on the `cost`, since its risk is bounded; or else always thinking does. A rival takes
    the lead if it is `cheaper` and its `standing` is "as good". That is its standing against always thinking or, if it
    is better, against a leading CopT that got no more prompts right. `thinking_starved` counts the prompts on which
    always thinking ran out of tokens and was wrong, which makes every other method look better.

    Args:
        copt: What the calibrated options give, if there are any.
    """
    margin, always = min(max_risk, MAX_MARGIN), table.always

    def entry(outcomes: Outcomes, **method: Any) -> dict[str, Any]:
        difference = paired_difference(outcomes.correct, always.correct)
        saved = saving(getattr(outcomes, cost), getattr(always, cost))
        return method | {"saving": saved, "accuracy_difference": difference, "standing": standing(difference, margin)}

    leader: dict[str, Any] = {"method": "always"}
    if copt is not None and (own := entry(copt, method="copt"))["saving"]["low"] > 0:
        leader = own
    tried: dict[str, dict[str, Any]] = {"never": {"method": "never"}} if "never" in settings.get("methods", ()) else {}
    for budget in settings.get("thinking_budgets", ()):
        tried[budget_key(budget)] = {"method": "budget", "thinking_budget": budget}
    rivals = []
    for key, method in tried.items():
        rival = entry(table.attempts[key], **method)
        rival["cheaper"] = rival["saving"]["low"] > 0
        if copt is not None and leader["method"] == "copt":
            rival["cheaper"] &= rival["saving"]["value"] >= leader["saving"]["value"]
            difference = paired_difference(table.attempts[key].correct, copt.correct)
            found = standing(difference, margin)
            if difference["value"] >= 0 and STANDINGS.index(found) < STANDINGS.index(rival["standing"]):
                rival |= {"standing": found, "against_copt": difference}
        rivals.append(rival)
    rivals.sort(key=lambda rival: -rival["saving"]["value"])
    best = next((rival for rival in rivals if rival["cheaper"] and rival["standing"] == "as good"), leader)
    starved = int(((table.thinking_cut | ~always.completed) & ~always.correct).sum())
    return {"recommended": best, "rivals": rivals, "margin": margin, "thinking_starved": starved}
