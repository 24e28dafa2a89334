"""Read the thinking format, and how far the turn has got, from the tokenizer and the end of a prompt."""

import re
from dataclasses import replace
from pathlib import PurePath
from typing import Literal

from hf_copt.core.config import CoptConfig
from hf_copt.core.formats.families import FAMILIES, FORMATS, PLAIN, Family
from hf_copt.core.formats.format import ThinkingFormat
from hf_copt.core.formats.vocabulary import Vocabulary

PromptState = Literal["fresh", "open", "underway"]

_TAG = r"[<\[◁][|/\w:]{0,24}(?:think|thought|reasoning)[|\w:]{0,24}[>\]▷]"
_TAG_SIGN = re.compile(_TAG, re.IGNORECASE)
_TEMPLATE_SIGN = re.compile(rf"{_TAG}|enable_thinking|reasoning_content|reasoning_effort", re.IGNORECASE)


def choose_format(config: CoptConfig, vocabulary: Vocabulary, model_type: str, prompt: str) -> ThinkingFormat:
    """The format that `config` names or that is detected, with the markers that `config` replaces."""
    given = {
        "skip_marker": config.end_of_thinking_text,
        "open_marker": config.restart_think_text,
        "close_marker": config.restart_end_think_text,
    }
    markers = {name: text for name, text in given.items() if text is not None}
    chosen = config.thinking_format
    base = FORMATS[chosen] if isinstance(chosen, str) else chosen or _detect(vocabulary, model_type, prompt)
    if base is None:
        sign = _unknown_sign(vocabulary, prompt)
        if sign and not {"open_marker", "close_marker"} <= markers.keys():
            raise ValueError(
                f"This model seems to have a thinking mode (it uses {sign!r}), but matches no known format. Pass "
                "thinking_format=ThinkingFormat(open_marker=..., close_marker=...), or thinking_format='plain' if "
                "it does not think."
            )
        base = replace(PLAIN, phrases=False, skip_marker=None) if sign else PLAIN
    if markers.keys() - {"skip_marker"} and base.open_marker in base.block:
        base = replace(base, empty_block=None)
    return ThinkingFormat.from_dict(vars(base) | markers)


def prompt_state(fmt: ThinkingFormat, vocabulary: Vocabulary, prompt: str) -> PromptState:
    """`fresh`: nothing of the turn is written. `open`: only the open marker. `underway`: more than that."""
    if fmt.phrases:
        return "open" if prompt.rstrip().endswith(fmt.open_marker.strip()) else "fresh"
    opener, markers = fmt.open_marker.strip(), _markers(fmt)
    if prompt.rstrip().endswith(opener):
        return "open"
    if prompt.rstrip().endswith(fmt.tool_result_ends):
        return "fresh"
    header = (fmt.turn_header or "").strip()
    if header and header in prompt:
        return "underway" if prompt.rpartition(header)[2].strip() else "fresh"
    boundaries = (token for token in vocabulary.special if not any(token in marker for marker in markers))
    turn = prompt[max([0, *(prompt.rfind(token) for token in boundaries)]) :]
    return "underway" if any(marker in turn for marker in markers) else "fresh"


def _markers(fmt: ThinkingFormat) -> tuple[str, ...]:
    return fmt.open_marker.strip(), fmt.close_marker.strip(), fmt.skip.strip()


def _detect(vocabulary: Vocabulary, model_type: str, prompt: str) -> ThinkingFormat | None:
    def fit(family: Family) -> tuple[bool, bool, int]:
        header = family.format.turn_header or ""
        types = max((len(prefix) for prefix in family.model_types if model_type.startswith(prefix)), default=0)
        return any(prompt.endswith(header + tail) for tail in family.tails), header.strip() in prompt, types

    best = max((family for family in FAMILIES if _thinks_in(family, vocabulary, prompt)), key=fit, default=None)
    if best is None:
        return None
    name = PurePath(vocabulary.tokenizer.name_or_path).name.lower()
    instruct = "instruct" in name and not re.search("think|reason", name)
    if best.has_twin and instruct and prompt_state(best.format, vocabulary, prompt) == "fresh":
        return PLAIN
    return best.format


def _thinks_in(family: Family, vocabulary: Vocabulary, prompt: str) -> bool:
    """Whether there is evidence for the family's markers. Markers in the body of a prompt are none."""
    fmt, markers = family.format, _markers(family.format)
    if prompt.rstrip().endswith(markers) or any(marker in vocabulary.template for marker in markers):
        return True
    # The vocabulary alone proves little: a model that never thinks often inherits a sibling's markers.
    first_tag = re.split(r"(?<=[>\]])", fmt.skip)[0]
    own_header = not family.has_twin and "" in family.tails and prompt.endswith(fmt.turn_header or "")
    return first_tag in vocabulary.added and (own_header or not vocabulary.template)


def _unknown_sign(vocabulary: Vocabulary, prompt: str) -> str | None:
    if found := _TEMPLATE_SIGN.search(vocabulary.template):
        return found[0]
    if found := re.search(rf"({_TAG})\s*$", prompt[-128:], re.IGNORECASE):
        return found[1]
    tags = [token for token in vocabulary.added if _TAG_SIGN.fullmatch(token)]
    inherited = any(fmt.close_marker in tags for fmt in FORMATS.values())
    return tags[0] if tags and not inherited else None
