"""The sentences of a conclusion. Each function reads the figures of a calibration file."""

from collections.abc import Iterator, Mapping
from typing import Any

from hf_copt.evaluation.calibration.recommending import standing
from hf_copt.evaluation.measures.statistics import Estimate
from hf_copt.evaluation.reports.wording import chance_text, change, interval, options_text

Figures = Mapping[str, Any]


def rival_leads(figures: Figures) -> bool:
    """Whether thinking off or a fixed budget is recommended, or might be with more prompts."""
    return any(rival["cheaper"] and rival["standing"] in ("as good", "unsure") for rival in figures["rivals"])


def of_rivals(figures: Figures) -> Iterator[str]:
    """Thinking off and each fixed budget. One that leads comes first, with how to use it."""

    def rank(rival: Figures) -> tuple[bool, bool]:
        return rival != figures["recommended"], not (rival["cheaper"] and rival["standing"] == "unsure")

    for place, rival in enumerate(sorted(figures["rivals"], key=rank)):
        name = _name(rival)
        saved = f"takes {change(rival['saving']['value'], figures['minimised'])} than always thinking"
        accuracy = _accuracy(figures, rival["accuracy_difference"])
        if place or not rival_leads(figures):
            yield f"{name.capitalize()} {saved}. {accuracy}"
            continue
        if rival != figures["recommended"]:
            yield f"Too few prompts to choose: {name} costs less, and may be as good. It {saved}. Add prompts."
        elif "against_copt" in rival:
            risk = f"{100 * figures['risk']['max_risk']:g}%"
            yield f"If you accept a risk of {risk}, use {name}: it is as good as CopT then, and costs less. It {saved}."
        else:
            yield f"Use {name} here: it is the cheapest method that is as good. It {saved}."
        yield accuracy
        yield _how(rival.get("thinking_budget"), figures)
    if (starved := figures["thinking_starved"]) > figures["margin"] * figures["settings"]["prompts"]:
        yield (
            f"Always thinking ran out of tokens on {starved} of the prompts that it got wrong. So all this holds only "
            "for the same limits: with a larger --max-new-tokens, thinking may do better."
        )
    if not any(rival["method"] == "never" for rival in figures["rivals"]):
        yield "Thinking off was not measured, and may be as good. `hf-copt eval` measures it by default."


def _name(rival: Figures) -> str:
    return "thinking off" if rival["method"] == "never" else f"a thinking budget of {rival['thinking_budget']} tokens"


def _how(budget: int | None, figures: Figures) -> str:
    if budget is None:
        return (
            "To turn thinking off, use the chat template's switch, such as enable_thinking=False. If it has none, give "
            'CopT tau_a=float("inf") and draft_max_new_tokens=0.'
        )
    wraps_up = ", wrap_up=True" if figures.get("wrap_up") else ""
    return f"To think up to that budget, give CopT draft=False{wraps_up} and max_thinking_tokens={budget}."


def _accuracy(figures: Figures, difference: Estimate, whose: str = "its") -> str:
    what = "accuracy" if figures["settings"]["standard"] == "answers" else "agreement"
    unsettled = f"{figures['settings']['prompts']} prompts are too few to tell"
    meaning = {
        "as good": f"so it is as good, to within {100 * figures['margin']:g} points",
        "unsure": f"and {unsettled} whether that is as good",
        "seems worse": f"so it seems worse, though {unsettled} for sure",
        "worse": "so it is worse",
    }[standing(difference, figures["margin"])]
    return f"Against always thinking, {whose} {what} changes by {interval(difference, '+.1f')} points, {meaning}."


def of_copt(figures: Figures) -> Iterator[str]:
    """Whether the calibrated options pay, what they lose, and how they do against chance."""
    yield _pays(figures)
    risk, expected = figures["risk"], figures["expected"]
    yield (
        f"That is with {options_text(figures)}, chosen on these same prompts. The risk is the share of prompts on "
        f"which they lose the answer of always thinking: at most {100 * risk['max_risk']:g}%, with "
        f"{100 * risk['confidence']:g}% confidence."
    )
    yield _accuracy(figures, expected["accuracy_difference"], "CopT's")
    if expected["may_hedge"]:
        tokens = change(1 - expected["hedged"]["tokens"] / expected["always_tokens"], "tokens")
        steps = change(1 - expected["hedged"]["steps"]["mean"] / expected["always_steps"]["mean"], "steps")
        yield (
            "Where the hardware has room to spare, these options also think beside the draft (a hedge). The estimate "
            f"is then {steps} of waiting than always thinking, for {tokens}."
        )
    if figures["gates"]:
        yield _gate(figures)
    if figures["random"] and expected["accepted"]:
        yield chance_text(figures["random"])


def _pays(figures: Figures) -> str:
    """Whether CopT pays in the cost that was minimised, and what that does to the other."""
    expected, cost = figures["expected"], figures["minimised"]
    saved = {"tokens": expected["token_saving"], "seconds": expected["time_saving"]}
    other = next((name for name in saved if name != cost and saved[name]), None)
    worse = other is not None and saved[other]["value"] <= 0
    takes = f"at a risk of {100 * figures['risk']['max_risk']:g}% it takes {change(saved[cost]['value'], cost)}"
    takes += " than always thinking"
    if other:
        joined = "but" if worse == (saved[cost]["value"] > 0) else "and"
        takes += f", {joined} {change(saved[other]['value'], other)}"
    if expected["hedges"] and saved["seconds"]:
        takes += " (its hedge spends tokens, and is taken to cost no time)"
    if rival_leads(figures):
        return f"As for CopT, {takes}."
    if saved[cost]["value"] <= 0:
        return f"CopT does not pay here: {takes}. Think always, or accept a higher --max-risk."
    if saved[cost]["low"] <= 0:
        return f"CopT may not pay here: {takes}. That saving may be luck, so think always, or add prompts."
    noun = "time" if cost == "seconds" else cost
    if figures["gates"] and figures["gates"]["against_chance"][figures["gate"]] == "chance":
        return f"CopT saves {noun} here, but its gate is no better than chance: {takes}."
    if worse:
        return f"CopT saves only {noun} here: {takes}."
    if (own := figures["recommended"]["standing"]) == "as good":
        return f"CopT pays here: {takes}."
    safe = (rival for rival in figures["rivals"] if rival["standing"] == "as good" and rival["saving"]["low"] > 0)
    instead = next((f"use {_name(rival)}" for rival in safe), "think always, or calibrate to a lower --max-risk")
    price = "some loss of accuracy" if own == "worse" else "the risk"
    return f"CopT pays here, if you accept {price}: {takes}. If not, {instead}."


def _gate(figures: Figures) -> str:
    gate, gates = figures["gate"], figures["gates"]
    verdict = {
        "better": "spots wrong drafts better than chance",
        "chance": "is no better than chance at spotting wrong drafts",
        "unsure": f"cannot be told from chance, with {gates['wrong']} wrong drafts among {gates['drafts']}",
    }[gates["against_chance"][gate]]
    area = gates["auc"][gate]
    return f"The gate {gate} {verdict}" + (f" (AUC {interval(area, '.2f', 1)}; a coin has 0.5)." if area else ".")
