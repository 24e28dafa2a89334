"""The built-in thinking formats, and what tells each family apart. This file is data."""

from dataclasses import dataclass, replace

from hf_copt.core.formats.format import ThinkingFormat


@dataclass(frozen=True)
class Family:
    """A format with its signs.

    Attributes:
        model_types: Prefixes of `config.model_type`.
        tails: What the template can put after the format's `turn_header`, in each of its modes.
        has_twin: Models that never think share this vocabulary and header, so those prove nothing.
        signs: Patterns for the template or the model's name, where nothing else shows that it thinks.
        only_thinks: Its models have no mode without thinking, though the template may leave them to open it.
        switches, user_header: If there are switches, thinking is off unless one precedes the user's first turn.
    """

    format: ThinkingFormat
    model_types: tuple[str, ...]
    tails: tuple[str, ...] = ("",)
    has_twin: bool = False
    signs: tuple[str, ...] = ()
    only_thinks: bool = False
    switches: tuple[str, ...] = ()
    user_header: str = ""


PLAIN = ThinkingFormat(
    name="plain",
    skip_marker="Answer:",
    open_marker="Let's think step by step.",
    close_marker="\n\nFinal answer:",
    phrases=True,
)

_TIGHT = ThinkingFormat(open_marker="<think>", close_marker="</think>", tool_call_openers=("<tool_call>",))
_SPACED = replace(_TIGHT, after_open="\n", before_close="\n", after_close="\n\n")
_CHATML = "<|im_start|>assistant\n"
_QWEN = replace(_SPACED, name="qwen3", turn_header=_CHATML)
_QWEN_TAILS = ("", "<think>\n", "<think>\n\n</think>\n\n")
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DEEPSEEK_HEADER = f"<{_BAR}Assistant{_BAR}>"
_DEEPSEEK_CALLS = (f"<{_BAR}tool▁calls▁begin{_BAR}>",)
_DEEPSEEK_R1 = replace(_SPACED, name="deepseek_r1", turn_header=_DEEPSEEK_HEADER, tool_call_openers=_DEEPSEEK_CALLS)
_GLM = replace(_TIGHT, turn_header="<|assistant|>", tool_call_ends=("<|observation|>",))
_NEMOTRON = replace(_SPACED, after_close="\n", empty_block="<think></think>")
_FINAL = "<|channel|>final<|message|>"
_NEXT_MESSAGE = "<|end|><|start|>assistant"

# Where the signs fit several families equally, the first wins.
FAMILIES = (
    Family(_QWEN, ("qwen2", "qwen3"), _QWEN_TAILS, has_twin=True),
    Family(replace(_QWEN, name="qwen3_5"), ("qwen3_5",), _QWEN_TAILS, has_twin=True),
    Family(
        replace(_DEEPSEEK_R1, tool_result_ends=(f"<{_BAR}tool▁outputs▁end{_BAR}>",)),
        ("qwen2", "qwen3", "llama", "deepseek_v3"),
        ("", "<think>\n"),
        only_thinks=True,
    ),
    Family(
        replace(_TIGHT, name="deepseek_v3_1", turn_header=_DEEPSEEK_HEADER, tool_call_openers=_DEEPSEEK_CALLS),
        ("deepseek_v3",),
        ("<think>", "</think>", "<think></think>"),
    ),
    Family(
        ThinkingFormat(
            name="gpt_oss",
            skip_marker=_FINAL,
            open_marker="<|channel|>analysis<|message|>",
            close_marker=_NEXT_MESSAGE + _FINAL,
            empty_block=_FINAL,
            turn_header="<|start|>assistant",
            tool_call_closers=(_NEXT_MESSAGE + "<|channel|>commentary", _NEXT_MESSAGE + " to"),
            tool_call_ends=("<|call|>",),
            tool_skip_marker="<|channel|>commentary",
            tool_signs=("# Tools", "namespace functions"),
        ),
        ("gpt_oss",),
        ("", _FINAL),
    ),
    Family(
        replace(_QWEN, name="smollm3", after_close="\n"), ("smollm3",), ("", "<think>\n\n</think>\n"), has_twin=True
    ),
    Family(
        replace(_GLM, name="glm4_5", before_open="\n", after_close="\n"),
        ("glm",),
        ("", "\n<think></think>"),
        has_twin=True,
    ),
    Family(replace(_GLM, name="glm4_7"), ("glm",), ("<think>", "</think>")),
    Family(
        ThinkingFormat(
            name="mistral",
            open_marker="[THINK]",
            close_marker="[/THINK]",
            turn_header="[/INST]",
            tool_call_openers=("[TOOL_CALLS]",),
            tool_result_ends=("[/TOOL_RESULTS]",),
        ),
        ("mistral", "ministral"),
        has_twin=True,
        switches=("[THINK]", '"reasoning_effort": "high"'),
        user_header="[INST]",
    ),
    Family(
        replace(
            _NEMOTRON, name="nemotron_v2", turn_header="<SPECIAL_11>Assistant\n", tool_call_openers=("<TOOLCALL>",)
        ),
        ("nemotron",),
        ("<think>\n", "<think></think>"),
    ),
    Family(replace(_NEMOTRON, name="nemotron_3", turn_header=_CHATML), ("nemotron",), ("<think>\n", "<think></think>")),
    Family(
        replace(
            _TIGHT,
            name="granite3_3",
            turn_header="<|start_of_role|>assistant<|end_of_role|>",
            tool_call_openers=("<|tool_call|>",),
        ),
        ("granite",),
        has_twin=True,
        switches=("<think>",),
        user_header="<|start_of_role|>user",
    ),
    Family(
        ThinkingFormat(
            name="gemma4",
            open_marker="<|channel>thought\n",
            close_marker="<channel|>",
            turn_header="<|turn>model\n",
            tool_call_openers=("<|tool_call>",),
            tool_call_ends=("<|tool_response>",),
            tool_result_ends=("<tool_response|>",),
        ),
        ("gemma4",),
        ("", "<|channel>thought\n<channel|>"),
        switches=("<|think|>",),
        user_header="<|turn>user",
    ),
    Family(
        ThinkingFormat(
            name="seed_oss",
            open_marker="<seed:think>",
            close_marker="</seed:think>",
            after_close="\n",
            turn_header="<seed:bos>assistant\n",
            tool_call_openers=("<seed:tool_call>",),
        ),
        ("seed_oss",),
    ),
    Family(
        replace(_TIGHT, name="olmo3", turn_header=_CHATML, tool_call_openers=("<function_calls>",)),
        ("olmo",),
        ("<think>",),
    ),
    Family(
        replace(_TIGHT, name="lfm2", turn_header=_CHATML, tool_call_openers=("<|tool_call_start|>",)),
        ("lfm2",),
        ("", "<think>"),
        has_twin=True,
    ),
    Family(replace(_TIGHT, name="phi4", turn_header="<|im_start|>assistant<|im_sep|>"), ("phi",), only_thinks=True),
    Family(
        replace(_SPACED, name="phi4_mini", turn_header="<|assistant|>"),
        ("phi",),
        has_twin=True,
        signs=("an AI math expert developed by Microsoft", "phi-4-mini-(flash-)?reasoning"),
        only_thinks=True,
    ),
    Family(
        replace(
            _TIGHT,
            name="kimi_k2",
            turn_header="<|im_assistant|>assistant<|im_middle|>",
            tool_call_openers=("<|tool_calls_section_begin|>",),
        ),
        ("kimi",),
        only_thinks=True,
    ),
    Family(
        replace(_SPACED, name="minimax_m2", turn_header="]~b]ai\n", tool_call_openers=("<minimax:tool_call>",)),
        ("minimax",),
        ("<think>\n",),
    ),
)

FORMATS = {PLAIN.name: PLAIN} | {family.format.name: family.format for family in FAMILIES}

# How a model with no thinking mode may start a tool call, each with the token or the words of a prompt that show it.
PLAIN_CALLS = {opener: opener for fmt in FORMATS.values() for opener in fmt.tool_call_openers} | {
    "<|python_tag|>": "<|python_tag|>",
    '{"name":': '{"name": function name, "parameters":',  # Llama 3
}
