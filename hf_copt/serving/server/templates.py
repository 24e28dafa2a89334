"""The chat template that a server renders, and the reasoning efforts that it takes."""

import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from hf_copt.common.prompting import prompt_ids
from hf_copt.core.formats.vocabulary import Vocabulary

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
SAMPLE_CHAT = ({"role": "user", "content": "?"},)

_HARMONY_EFFORTS = ("low", "medium", "high")  # vLLM renders gpt-oss's prompts in code, and not with its template


def with_template(tokenizer: Any, given: str | None) -> Any:
    """A tokenizer that has the template of `--chat-template` as its own. That is a file or a text."""
    from vllm.exceptions import VLLMValidationError
    from vllm.renderers.chat_utils import load_chat_template

    if given is None or not hasattr(tokenizer, "get_chat_template"):  # Mistral's has its format in code
        return tokenizer
    own = deepcopy(tokenizer)
    try:
        own.chat_template = load_chat_template(given)
    except VLLMValidationError as error:
        raise ValueError(f"--chat-template {given} is no file that can be read. Check its path.") from error
    return own


def effort_map(vocabulary: Vocabulary, model_type: str, template_args: Mapping[str, Any]) -> dict[str, str]:
    """For each effort that the model's prompt cannot state, the nearest that it can: the higher one of two."""
    if model_type == "gpt_oss":
        known = list(_HARMONY_EFFORTS)
    elif "reasoning_effort" in vocabulary.template:
        known = [effort for effort in EFFORTS if _renders(vocabulary, effort, template_args)]
    else:
        return {}
    thinking = [effort for effort in reversed(known) if effort != "none"]
    return {
        effort: min(thinking, key=lambda other: abs(EFFORTS.index(other) - EFFORTS.index(effort)))
        for effort in EFFORTS
        if thinking and effort not in known
    }


def _renders(vocabulary: Vocabulary, effort: str, template_args: Mapping[str, Any]) -> bool:
    """A template may take an effort that it does not know for its default, so it must name the rarer ones."""
    if effort in ("minimal", "xhigh", "max") and not re.search(rf"""["']{effort}["']""", vocabulary.template):
        return False
    try:
        prompt_ids(vocabulary, SAMPLE_CHAT, {**template_args, "reasoning_effort": effort})
    except ValueError:
        return False
    return True
