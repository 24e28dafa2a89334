"""Count what a file of replies holds, and say it."""

from collections.abc import Iterable, Mapping
from typing import Any

from hf_copt.core.trace import COMPLETED

_TOKENS = ("prompt_tokens", "thinking_tokens", "total_tokens")


def summarise(lines: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """See `batch`."""
    counts = dict.fromkeys(("prompts", "errors", "thought", "incomplete", *_TOKENS), 0)
    first_error = None
    for line in lines:
        counts["prompts"] += 1
        if line.get("error") is not None:
            counts["errors"] += 1
            first_error = first_error or line["error"]
            continue
        counts["thought"] += line["thinking_tokens"] > 0
        counts["incomplete"] += line["finish_reason"] not in COMPLETED
        for name in _TOKENS:
            counts[name] += line[name]
    return counts | {"first_error": first_error}


def summary_text(summary: Mapping[str, Any]) -> str:
    replies = summary["prompts"] - summary["errors"]
    lines = [
        f"Prompts:   {summary['prompts']:,}",
        f"Thought:   {summary['thought']:,} ({summary['thought'] / max(replies, 1):.0%} of the replies)",
        "Tokens:    {total_tokens:,} generated, {thinking_tokens:,} of them thinking; {prompt_tokens:,} read".format(
            **summary
        ),
        f"Cut short: {summary['incomplete']:,}",
        f"Errors:    {summary['errors']:,}",
    ]
    if summary["incomplete"]:
        lines.append("If a reply was cut short with the `finish_reason` token_limit, raise --max-new-tokens.")
    if summary["errors"]:
        lines.append(f"A prompt that failed has an `error` in its line. The first is {summary['first_error']}")
    return "\n".join(lines)
