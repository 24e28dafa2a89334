"""A summary and a calibration in words, for the terminal and the report."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from hf_copt.evaluation.measures.statistics import Estimate

COLUMNS = (
    "Method",
    "Accuracy %",
    "vs always think",
    "Tokens",
    "Saved %",
    "Seconds",
    "Accepted %",
    "Incomplete",
    "Unread",
)
WAIT_COLUMNS = ("Method", "Tokens", "Steps", "Seconds", "First token", "Hedged: tokens", "steps", "seconds")
GATE_COLUMNS = ("Gate", "AUC", "Against chance")
GATE_VERDICTS = {"better": "better", "chance": "no better", "unsure": "too few to tell"}
KEY = (
    "CopT drafts an answer, a gate scores the doubt in it, and the model thinks only if that score is above tau_a. "
    "Accepted: drafts that became the answer. Incomplete: replies that were cut short. Unread: replies in which the "
    "grader found no answer; they count as wrong. Tokens and seconds are means per prompt, with rejected drafts. "
    "Brackets hold 95% intervals."
)
AUC_KEY = (
    "The AUC is how often a gate doubts a wrong draft more than a right one: 0.5 is a coin, and 1 is perfect. The "
    "verdict allows for the luck of trying several gates."
)


def interval(estimate: Estimate | None, style: str = ".1f", scale: int = 100) -> str:
    if estimate is None:
        return "none (it takes both right and wrong drafts)"
    value, low, high = (format(scale * part, style) for part in (estimate["value"], estimate["low"], estimate["high"]))
    return f"{value} [{low}, {high}]"


def method_cells(entry: Mapping[str, Any]) -> list[str]:
    """One method's text under each of `COLUMNS`."""
    baseline = entry["method"] == "always"
    return [
        entry["label"],
        interval(entry["accuracy"]),
        "-" if baseline else interval(entry["accuracy_difference"], "+.1f"),
        f"{entry['tokens']:.1f}",
        "-" if baseline else f"{round(100 * entry['token_saving']['value'])}",
        "-" if entry.get("seconds") is None else f"{entry['seconds']:.3f}",
        "-" if entry["accepted"] is None else f"{100 * entry['accepted']:.0f}",
        *(str(entry.get(name, "-")) for name in ("incomplete", "unreadable")),
    ]


def table_rows(figures: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The methods of a summary or of one of its groups, and then the random choice."""
    return [*figures["methods"], *filter(None, [figures["random"]])]


def chance_text(random: Mapping[str, Any], subject: str = "CopT") -> str:
    """What share of thinking's gain CopT keeps for what share of its extra tokens, from `random_choice`'s figures."""
    gain = f"Always thinking gains {interval(random['thinking_gain'], '+.1f')} points over the drafts alone."
    kept, spent = random["gain_kept"], random["extra_tokens"]
    if kept is None or spent is None:
        what = "gain" if kept is None else "extra cost"
        return f"{gain} Thinking's {what} is too small or too uncertain to say what share of it {subject} has."
    # Beyond these ends, a coin would always think, or never.
    coin = min(1.0, max(0.0, spent["value"]))
    verdict = (
        "better than" if kept["low"] > coin else "worse than" if kept["high"] < coin else "not clearly better than"
    )
    return (
        f"{gain} {subject} keeps {_share(kept)} of that gain, for {_share(spent)} of thinking's extra tokens. That is "
        f"{verdict} a random choice between the draft and thinking, which keeps {coin:.0%} for no more tokens."
    )


def in_force_text(summary: Mapping[str, Any]) -> str:
    random = summary["random"]
    return chance_text(random, f"CopT at tau_a={random['tau_a']}")


def _share(estimate: Estimate) -> str:
    return f"{estimate['value']:.0%} [{estimate['low']:.0%}, {estimate['high']:.0%}]"


def wait_cells(entry: Mapping[str, Any]) -> list[str]:
    """One method's text under each of `WAIT_COLUMNS`."""

    def cells(costs: Mapping[str, Any]) -> list[str]:
        return [f"{costs['tokens']:.0f}", _spread(costs["steps"], ".0f"), _spread(costs["reply_seconds"], ".2f")]

    hedged = cells(entry["hedged"]) if entry.get("hedged") else ["-"] * 3
    return [entry["label"], *cells(entry), _spread(entry["first_token_seconds"], ".2f"), *hedged]


def _spread(wait: Mapping[str, float] | None, style: str) -> str:
    return "-" if wait is None else f"{wait['mean']:{style}} / {wait['p95']:{style}}"


def wait_key(run: Mapping[str, Any]) -> str:
    """How the waits were taken."""
    key = (
        "Waits are the mean / the 95th percentile. A step is one pass of the model. Hedged: with the option hedge, "
        "which thinks beside the draft and drops the loser, to wait less for more tokens."
    )
    if not (hardware := run.get("hardware")):
        return key
    return (
        f"{key} Seconds are estimates for {hardware['device']}, from when a prompt starts, among up to "
        f"{hardware['batch_size']}. They are added up from separate calls, include every gate that was scored, and "
        "take a hedge to cost no time. For one user's wait, pass --batch-size 1, and one gate as --gates."
    )


def options_text(options: Mapping[str, Any]) -> str:
    """What a calibration chose."""
    names = ("gate", "tau_a", "tau_r", "confirm", "early_exit", "give_up", "draft_max_new_tokens")
    shown = names if options.get("draft", True) else ("draft", "early_exit")
    return ", ".join(f"{name} = {options[name]}" for name in shown if options.get(name) is not None)


def change(saved: float, measure: str) -> str:
    """A saving, as "12% fewer tokens" or "an estimated 3% more time". Times are put together from separate calls."""
    less, noun = {"tokens": ("fewer", "tokens"), "steps": ("fewer", "steps"), "seconds": ("less", "time")}[measure]
    amount = f"{abs(saved):.0%}" if abs(saved) >= 0.01 else f"{abs(saved):.2%}"
    return f"{'an estimated ' * (measure == 'seconds')}{amount} {less if saved > 0 else 'more'} {noun}"


def grader_name(settings: Mapping[str, Any]) -> str:
    return "judge (model-graded)" if settings["grader"] == "judge" else str(settings["grader"])


def group_title(group: Mapping[str, Any]) -> str:
    return f"{group['column']} = {' '.join(group['value'].split())[:80]} ({group['prompts']} prompts)"


def by_gate(summary: Mapping[str, Any], figure: str) -> dict[str, Any]:
    """One of the gates' figures, with the gate in force under its own name."""
    return {summary["gate"] if gate == "copt" else gate: value for gate, value in summary["gates"][figure].items()}


def gate_cells(summary: Mapping[str, Any]) -> list[list[str]]:
    """Each gate's text under each of `GATE_COLUMNS`."""
    verdicts = by_gate(summary, "against_chance")
    areas = by_gate(summary, "auc").items()
    return [[gate, interval(area, ".2f", 1), GATE_VERDICTS[verdicts[gate]]] for gate, area in areas]


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def summary_text(summary: Mapping[str, Any]) -> str:
    settings, gates, conclusion = summary["settings"], summary["gates"], summary["conclusion"]
    lines = [
        f"{settings['model']} on {settings['prompts']} prompts of {summary['source']}, grader {grader_name(settings)}"
    ]
    if summary["methods"]:
        lines += ["", *_aligned([COLUMNS, *map(method_cells, table_rows(summary))]), _wrapped(KEY)]
        lines += ["", _wrapped(in_force_text(summary))] if summary["random"] else []
        lines += ["", *_aligned([WAIT_COLUMNS, *map(wait_cells, summary["methods"])]), _wrapped(wait_key(summary))]
    if gates["drafts"]:
        title = f"AUC for spotting a wrong draft ({gates['wrong']} of the {gates['drafts']} drafts are wrong)"
        lines += ["", title, *_aligned([GATE_COLUMNS, *gate_cells(summary)]), _wrapped(AUC_KEY)]
    for group in summary["groups"]:
        methods = [COLUMNS, *map(method_cells, table_rows(group))]
        rows = methods if group["methods"] else [GATE_COLUMNS, *gate_cells({**summary, **group})]
        lines += ["", group_title(group), *_aligned(rows)]
    advice = [*_concluded(conclusion["headline"], conclusion["findings"]), conclusion["action"]]
    return "\n".join([*lines, *_noted(summary["notes"]), "", *advice, f"  {conclusion['command']}"])


def calibration_text(calibration: Mapping[str, Any]) -> str:
    chosen = options_text(calibration)
    if "think_share" in calibration:
        return "\n".join([f"Chosen: {chosen}", "", calibration["conclusion"], *_noted(calibration["notes"])])
    risk, expected = calibration["risk"], calibration["expected"]
    measure = "Accuracy" if calibration["settings"]["standard"] == "answers" else "Agreement"
    rows = {
        "Chosen": chosen,
        "Risk": f"at most {risk['upper_bound']:.2%} with {100 * risk['confidence']:g}% confidence (limit "
        f"{100 * risk['max_risk']:g}%)",
        "Drafts accepted": f"{expected['accepted']:.0%} of {risk['prompts']}; answers lost: {risk['overturned']}",
        "Tokens saved, %": interval(expected["token_saving"]),
        f"{measure}, points": f"{interval(expected['accuracy_difference'], '+.1f')} against always thinking",
    }
    lines = [f"{name + ':':<{max(map(len, rows)) + 2}}{text}" for name, text in rows.items()]
    for name, compared in (("gate", calibration["gates_compared"]), ("tau_r", calibration["tau_r_compared"])):
        if len(compared) > 1:
            entries = [{"method": "copt", "label": f"{name}={entry[name]}", **entry} for entry in compared]
            lines += ["", *_aligned([COLUMNS, *map(method_cells, entries)])]
    always = {name.removeprefix("always_"): value for name, value in expected.items() if name.startswith("always_")}
    waits = map(wait_cells, [{"label": "always think", **always}, {"label": "calibrated", **expected}])
    lines += ["", *_aligned([WAIT_COLUMNS, *waits]), _wrapped(wait_key(calibration))]
    advice = _concluded(calibration["conclusion"], calibration["findings"])
    return "\n".join([*lines, *_noted(calibration["notes"]), "", *advice])


def _concluded(headline: str, findings: Sequence[str]) -> list[str]:
    return [_wrapped(headline), *(_wrapped(f"- {finding}", "  ") for finding in findings)]


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 120, subsequent_indent=indent, break_on_hyphens=False)


def _noted(notes: Sequence[str]) -> list[str]:
    return ["", *(f"Note: {note}" for note in notes)] if notes else []
