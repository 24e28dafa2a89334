"""Fit vLLM's parsers, and the grammars that they make, to a reply whose thinking CopT has already parted from it."""

import json
from dataclasses import replace
from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.parser.abstract_parser import DelegatingParser
from vllm.parser.parser_manager import ParserManager

# It ends the thinking in the text that a reply gives its parser. Unicode keeps this character for such inner use.
THOUGHT_END = "\ufdd0"

_FINAL_CHANNEL = "<|channel|>final"


def reply_parser(args: Any, model_config: Any) -> type[Any] | None:
    """The parser of replies: thinking is what precedes `THOUGHT_END`, and vLLM's tool parser reads the rest.

    `None` for gpt-oss, whose own parser reads tokens and not text.
    """
    if model_config.hf_config.model_type == "gpt_oss":
        return None
    of_tools: Any = ParserManager.get_parser(
        tool_parser_name=args.tool_call_parser,
        enable_auto_tools=args.enable_auto_tool_choice,
        tool_strict_level=args.tool_strict_level,
        model_name=model_config.model,
    )
    base: Any = of_tools or DelegatingParser

    class ReplyParser(base):  # type: ignore[misc]
        def parse(self, model_output: str, request: Any, **arguments: Any) -> tuple[str | None, str | None, Any]:
            thought, _, answer = model_output.rpartition(THOUGHT_END)
            _, content, calls = super().parse(answer, request, **arguments)
            return thought or None, content or None, calls

        def parse_delta(self, delta_text: str, delta_token_ids: list[int], request: Any, **arguments: Any) -> Any:
            """A delta is all thinking, or all answer."""
            thought, is_thinking, _ = delta_text.partition(THOUGHT_END)
            if not is_thinking:
                return super().parse_delta(delta_text, delta_token_ids, request, **arguments)
            return DeltaMessage(reasoning=thought) if thought and request.include_reasoning else None

    return ReplyParser


def answer_grammar(request: Any, outputs: Any, strict_tools: bool = False) -> Any:
    """A request's `StructuredOutputsParams` for its answer alone, or `None`. Some parsers cover the whole turn."""
    tag = outputs.structural_tag or ""
    if _FINAL_CHANNEL in tag:
        # gpt-oss: an optional thought, then one of several messages, each with its header.
        whole = json.loads(tag)
        last = whole.get("format", {}).get("elements", [{}])[-1]
        messages = last.get("elements", [last])
        begins = [message.get("begin", "") for message in messages]
        if all(begin.startswith(_FINAL_CHANNEL) and "to=" not in begin for begin in begins):
            return replace(outputs, structural_tag=json.dumps(whole | {"format": messages[0]["content"]}))
        if not strict_tools and _only_limits_calls(request):
            return None  # a call ends gpt-oss's turn, and vLLM returns only the first in any case
    elif not request._grammar_from_parser:
        return outputs
    raise ValueError(
        "This model's parser makes one grammar for thinking and answer out of these `tools` or this `response_format`, "
        "which does not work with CopT. Send copt_enabled=false."
    )


def _only_limits_calls(request: Any) -> bool:
    """Whether the request's tools would have had no grammar without `parallel_tool_calls=false`."""
    strict = any(getattr(getattr(tool, "function", tool), "strict", None) for tool in request.tools or ())
    return request.parallel_tool_calls is False and request.tool_choice == "auto" and not strict
