"""Read the thinking format, and how far the turn has got, from the tokenizer and the end of a prompt."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from hf_copt.core.formats.families import FAMILIES, FORMATS, PLAIN, PLAIN_CALLS, Family
from hf_copt.core.formats.format import ThinkingFormat
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.presets import short_name

PromptState = Literal["fresh", "open", "thinking", "closed", "underway"]

_TAG = r"[<\[◁][|/\w:]{0,24}(?:think|thought|reasoning)[|\w:]{0,24}[>\]▷]"
_TAG_SIGN = re.compile(_TAG, re.IGNORECASE)
_LAST_TAG = re.compile(rf"({_TAG})\s*$", re.IGNORECASE)
_TEMPLATE_SIGN = re.compile(rf"{_TAG}|enable_thinking|reasoning_content|reasoning_effort", re.IGNORECASE)


def choose_format(
    chosen: str | ThinkingFormat | None,
    given: Mapping[str, str | None],
    vocabulary: Vocabulary,
    model_type: str,
    prompt: str,
) -> ThinkingFormat:
    """The format that is `chosen` or else detected, with the markers that are `given` by the names of their fields."""
    markers = {name: text for name, text in given.items() if text is not None}
    base = FORMATS[chosen] if isinstance(chosen, str) else chosen or _detect(vocabulary, model_type, prompt)
    if base is None:
        sign = _thinking_evidence(vocabulary, prompt)
        if sign and not {"open_marker", "close_marker"} <= markers.keys():
            raise ValueError(
                f"This model seems to have a thinking mode (it uses {sign!r}), but matches no known format. Pass "
                "thinking_format=ThinkingFormat(open_marker=..., close_marker=...), or thinking_format='plain' if "
                "it does not think."
            )
        base = replace(PLAIN, phrases=False, skip_marker=None) if sign else PLAIN
    if base.phrases and not base.tool_call_openers:
        shown = (opener for opener, sign in PLAIN_CALLS.items() if sign in vocabulary.added or sign in prompt)
        base = replace(base, tool_call_openers=tuple(shown))
    if markers.keys() - {"skip_marker"} and base.open_marker in base.block:
        base = replace(base, empty_block=None)
    return ThinkingFormat.from_dict(vars(base) | markers)


def prompt_state(fmt: ThinkingFormat, vocabulary: Vocabulary, prompt: str) -> PromptState:
    """How far the prompt has got into the model's turn.

    `fresh`: nothing of it is written. `open`: only the open marker. `thinking`: part of a thought. `closed`: thinking
    is over or skipped, and the answer is next. `underway`: anything else.
    """
    if fmt.phrases:
        return "open" if prompt.rstrip().endswith(fmt.open_marker.strip()) else "fresh"
    opener, *closers = markers = _markers(fmt)
    if prompt.rstrip().endswith(opener):
        return "open"
    if prompt.rstrip().endswith(fmt.tool_result_ends):
        return "fresh"
    header = (fmt.turn_header or "").strip()
    if header and header in prompt:
        turn = prompt.rpartition(header)[2]
        if not turn.strip():
            return "fresh"
    else:
        boundaries = (token for token in vocabulary.special if not any(token in marker for marker in markers))
        turn = prompt[max([0, *(prompt.rfind(token) for token in boundaries)]) :]
        if not any(marker in turn for marker in markers):
            return "fresh"
    if turn.rstrip().endswith(tuple(closers)):
        return "closed"
    before, opened, thought = turn.rpartition(opener)
    # Any control token ends a thought, and one before the marker may start a user's turn that only quotes it.
    quoted = any(token in before for token in _turn_tokens(fmt, vocabulary)) or not _may_open(before, vocabulary)
    ended = any(text in thought for text in (*closers, *fmt.tool_call_openers, *vocabulary.special))
    return "thinking" if opened and not (ended or quoted) else "underway"


def only_thinks(vocabulary: Vocabulary) -> bool:
    """Whether the chat template shows that the model has no mode without thinking, and so none to draft in."""

    def thinks(prompt: str) -> bool:
        if tag := _LAST_TAG.search(prompt[-128:]):
            return "/" not in tag[1]
        return any(
            family.only_thinks
            and prompt.endswith(family.format.turn_header or "")
            and (family.signs or family.format.close_marker in vocabulary.template)
            and _thinks_in(family, vocabulary, prompt)
            for family in FAMILIES
        )

    prompts = vocabulary.unthinking_prompts if vocabulary.template else []
    return bool(prompts) and all(map(thinks, prompts))


def is_switched_off(fmt: ThinkingFormat, prompt: str) -> bool:
    """Whether the family thinks only if its system message says so, and that of this prompt does not."""
    family = next((family for family in FAMILIES if family.switches and family.format.name == fmt.name), None)
    if family is None:
        return False
    system, found, _ = prompt.partition(family.user_header)
    return bool(found) and not any(switch in system for switch in family.switches)


def opens_thinking(fmt: ThinkingFormat, vocabulary: Vocabulary, written: str) -> bool:
    """Whether the open marker that ends what the model has `written` starts a thought, and is not merely mentioned."""
    before = written.rpartition(fmt.open_marker.strip())[0].rstrip()
    return not before or before.endswith((*vocabulary.special, *filter(None, [(fmt.turn_header or "").strip()])))


def _may_open(before: str, vocabulary: Vocabulary) -> bool:
    """Whether a thought can start after this text: on a new line, after a speaker's name or a control token."""
    return not before.strip() or before.rstrip(" ").endswith(("\n", ":", *vocabulary.special))


def _turn_tokens(fmt: ThinkingFormat, vocabulary: Vocabulary) -> list[str]:
    return [token for token in vocabulary.special if token in (fmt.turn_header or "")]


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
    name = short_name(str(vocabulary.tokenizer.name_or_path)).lower()
    instruct = "instruct" in name and not re.search("think|reason", name)
    if best.has_twin and instruct and prompt_state(best.format, vocabulary, prompt) == "fresh":
        return PLAIN
    return best.format


def _thinks_in(family: Family, vocabulary: Vocabulary, prompt: str) -> bool:
    """Whether there is evidence for the family's markers. Markers in the body of a prompt are none."""
    fmt, markers = family.format, _markers(family.format)
    if family.signs:
        evidence = f"{vocabulary.template}\n{vocabulary.tokenizer.name_or_path}"
        return any(re.search(sign, evidence, re.IGNORECASE) for sign in family.signs)
    if prompt.rstrip().endswith(markers) or any(marker in vocabulary.template for marker in markers):
        return True
    # The vocabulary alone proves little: a model that never thinks often inherits a sibling's markers.
    first_tag = re.split(r"(?<=[>\]])", fmt.skip)[0]
    own_header = not family.has_twin and "" in family.tails and prompt.endswith(fmt.turn_header or "")
    return first_tag in vocabulary.added and (own_header or not vocabulary.template)


def _thinking_evidence(vocabulary: Vocabulary, prompt: str) -> str | None:
    """Text which shows that the model has a thinking mode, if there is any."""
    if found := _TEMPLATE_SIGN.search(vocabulary.template):
        return found[0]
    if found := _LAST_TAG.search(prompt[-128:]):
        return found[1]
    tags = [token for token in vocabulary.added if _TAG_SIGN.fullmatch(token)]
    inherited = any(fmt.close_marker in tags for fmt in FORMATS.values())
    return tags[0] if tags and not inherited else None
