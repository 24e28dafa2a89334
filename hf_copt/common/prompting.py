"""What the commands share on any back end: their options, and the tokens of a chat."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from transformers import PreTrainedModel

from hf_copt.common.defaults import DEFAULT_MAX_NEW_TOKENS
from hf_copt.common.tokenising import tokenise
from hf_copt.core.config import OPTION_NAMES, CoptConfig, resolve_config
from hf_copt.core.formats.vocabulary import THINKING_SWITCHES as THINKING_SWITCHES
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.validation import whole_number

STOCK_SAMPLING = {"top_k": 50}  # what transformers applies where neither the model nor the call says

Chat = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]
ModelSource = str | os.PathLike[str] | PreTrainedModel


def split_options(options: Mapping[str, Any]) -> tuple[CoptConfig, dict[str, Any]]:
    """Check arguments for `generate` before a model is loaded, and part CopT's from the others.

    `temperature=0` means greedy, and any other sampling option means sampling, so that none is ignored.
    """
    others = {name: value for name, value in options.items() if value is not None}
    flat = {name: others.pop(name) for name in OPTION_NAMES if name in others}
    config = resolve_config(others.pop("copt_config", None), flat)
    if "max_new_tokens" in others:
        whole_number("max_new_tokens", others["max_new_tokens"], 1)
    for name, highest in (("temperature", float("inf")), ("top_k", float("inf")), ("top_p", 1), ("min_p", 1)):
        if not 0 <= others.get(name, 0) <= highest:
            raise ValueError(f"`{name}` must be between 0 and {highest}, but is {others[name]!r}.")
    if others.get("temperature") == 0:
        del others["temperature"]
        others["do_sample"] = False
    sampling = [name for name in ("temperature", "top_k", "top_p", "min_p") if name in others]
    if sampling and not others.setdefault("do_sample", True):
        raise ValueError(f"`{sampling[0]}` has no effect on greedy decoding. Leave it out, or sample.")
    return config, others


def as_template_takes(message: Mapping[str, Any], template: str) -> dict[str, Any]:
    """The message in a form of which `template` drops nothing in silence."""
    taken = dict(message)
    if taken["role"] == "developer" and "developer" not in template:
        taken["role"] = "system"
    if template and (thought := taken.get("reasoning_content")):
        taken["reasoning"] = thought
        if not (taken["content"] and taken.get("tool_calls")):  # gpt-oss refuses a call with both
            taken["thinking"] = thought
    # Some templates, such as SmolLM3's, expect tool calls in the message's text.
    if taken.get("tool_calls") and template and "tool_calls" not in template:
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in taken.pop("tool_calls"))
        parts = [taken["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        taken["content"] = "\n".join(filter(None, parts))
    return taken


def check_folder(model: str | os.PathLike[str]) -> None:
    if os.fspath(model).startswith((".", "/", "~")) and not os.path.isdir(model):
        raise FileNotFoundError(f"There is no model folder {model}. Check its path, or give a Hub name.")


def check_template_args(vocabulary: Vocabulary, template_args: Mapping[str, Any] | None) -> None:
    if template_args and not vocabulary.template:
        raise ValueError("This model has no chat template to take arguments. Leave out --template-arg.")


def check_tools(vocabulary: Vocabulary, tools: Tools | None) -> None:
    template = vocabulary.template
    if tools and "tools" not in template and (template or not vocabulary.has_chat_format):
        raise ValueError("This model's chat template has no place for tools. Use another model, or remove them.")


def default_budget(positions: int | None, prompt_length: int) -> int:
    """At most half of the positions that are left, because a rejected draft takes up some too."""
    room = (positions - prompt_length) // 2 if positions else 0
    return room if 0 < room < DEFAULT_MAX_NEW_TOKENS else DEFAULT_MAX_NEW_TOKENS


def with_thinking(template_args: Mapping[str, Any]) -> dict[str, Any]:
    """A chat template's arguments with thinking switched on under each of its names, unless they set one."""
    thinks = next((template_args[name] for name in THINKING_SWITCHES if name in template_args), True)
    return {**dict.fromkeys(THINKING_SWITCHES, thinks), **template_args}


def prompt_ids(
    vocabulary: Vocabulary,
    chat: Chat,
    template_args: Mapping[str, Any],
    tools: Tools = (),
    positions: int | None = None,
) -> list[int]:
    """The tokens that ask for the next turn of `chat`, with thinking switched on.

    Given the model's `positions`, it refuses a huge chat at once. Leave them out if the chat holds a document.
    """
    template = vocabulary.template
    check_tools(vocabulary, tools)
    if not vocabulary.has_chat_format:
        if len(chat) > 1:
            raise ValueError(
                "This model has no chat template, so it takes one question, with no system message or earlier "
                "turns. Use its instruct version for those."
            )
        return tokenise(vocabulary.tokenizer, chat[0]["content"] + "\n", positions, add_special_tokens=True)
    # mistral-common has its chat format in code, and takes no arguments for it.
    arguments = with_thinking(template_args) if template else {}
    if tools:
        arguments["tools"] = list(tools)
    messages = [as_template_takes(message, template) for message in chat]
    try:
        prompt: Any = vocabulary.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=not template, return_dict=False, **arguments
        )
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"This model's chat template refuses the chat ({error}). Change its messages.") from error
    return tokenise(vocabulary.tokenizer, prompt, positions) if template else list(prompt)
