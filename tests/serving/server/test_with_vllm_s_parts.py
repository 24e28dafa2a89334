"""Against vLLM's parsers and flags, for families that no test model stands for. No server is started."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from clients import SCHEMA, TOOL
from testbed import CONFIRMING, HARD, MODELS, SMOL, encode, load, run

from hf_copt import CoptConfig
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.gates import SpanScores
from hf_copt.core.rows.rules import Rules
from hf_copt.core.rows.setup import make_row
from hf_copt.serving.server.launch import serve_command
from hf_copt.serving.server.options import with_both_switches
from hf_copt.serving.server.templates import EFFORTS, with_template

pytestmark = pytest.mark.vllm

CHAT = [{"role": "user", "content": "?"}]
TOOLS = [{"type": "function", "function": TOOL}]


def flag(command, name):
    return command[len(command) - command[::-1].index(name)]


def chat_request(**fields):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    return ChatCompletionRequest(model="m", messages=CHAT, **fields)


def test_the_command_names_no_plugin_that_needs_consent_unless_the_operator_has(monkeypatch):
    def plugins():
        return serve_command(str(MODELS / "qwen3"), {"gate": "logprob"}, None, [])[1]["VLLM_PLUGINS"].split(",")

    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    assert ("lora_filesystem_resolver" in plugins(), "lora_hf_hub_resolver" in plugins()) == (True, False)
    monkeypatch.setenv("VLLM_PLUGINS", "lora_hf_hub_resolver")
    assert {"lora_hf_hub_resolver", "hf_copt"} <= set(plugins())


@pytest.mark.parametrize("switch", ["thinking", "enable_thinking"])
def test_thinking_is_on_under_either_name_until_an_operator_or_a_client_turns_it_off(switch):
    def template_args(given):
        flags = ["--default-chat-template-kwargs", json.dumps(given)]
        return json.loads(flag(serve_command(str(MODELS / "qwen3"), {"gate": "logprob"}, None, flags)[0], flags[0]))

    assert template_args({"other": 1}) == {"thinking": True, "enable_thinking": True, "other": 1}
    assert template_args({switch: False}) == {"thinking": False, "enable_thinking": False}
    assert with_both_switches({switch: False}, "high") == with_both_switches(None, "none")


def test_a_server_keeps_alive_drains_and_caches_thoughts_unless_its_operator_says_otherwise():
    names = ("--sse-keep-alive-interval", "--shutdown-timeout", "--prefix-cache-retention-interval")
    command, _ = serve_command(str(MODELS / "gpt_oss"), {"gate": "logprob"}, None, [])
    assert [flag(command, name) for name in names] == ["10", "600", "None"]
    command, _ = serve_command(str(MODELS / "gpt_oss"), {"gate": "logprob"}, None, [f"{name}=0" for name in names])
    assert not set(names) & set(command)


@pytest.mark.parametrize("own", [{}, {"minimal": "medium"}], ids=str)
def test_gpt_oss_takes_every_effort(own):
    from vllm.entrypoints.openai.parser.harmony_utils import REASONING_EFFORT

    flags = ["--reasoning-effort-map", json.dumps(own)]
    mapped = json.loads(flag(serve_command(str(MODELS / "gpt_oss"), {"gate": "logprob"}, None, flags)[0], flags[0]))
    assert mapped == {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"} | own
    assert {mapped.get(effort, effort) for effort in EFFORTS} == set(REASONING_EFFORT)


def test_a_calibrated_threshold_of_entropy_is_served_with_exact_entropies(tmp_path):
    def uses_extension(options, chosen=None):
        return "--worker-extension-cls" in serve_command(str(MODELS / "qwen3"), options, chosen, [])[0]

    for gate in ("entropy", "logprob"):
        path = tmp_path / f"{gate}.json"
        path.write_text(json.dumps({"gate": gate, "tau_a": 0.1, "calibrated_for": {"model": "qwen3"}}))
        assert uses_extension({"preset": str(path)}) == (gate == "entropy")
        assert not uses_extension({"preset": str(path)}, False) and not uses_extension({"gate": gate})


def test_a_given_template_is_a_file_or_a_text_and_leaves_the_tokenizer_as_it_was(tmp_path):
    tokenizer, path, text = load("qwen3")[1], tmp_path / "{own}.jinja", "{{ messages }}"
    path.write_text(text)
    assert [with_template(tokenizer, given).chat_template for given in (str(path), text)] == [text] * 2
    assert "<think>" in tokenizer.chat_template
    with pytest.raises(ValueError, match="--chat-template"):
        with_template(tokenizer, str(tmp_path / "missing.jinja"))


def responses_request(tools, **fields):
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

    flat = [{"type": "function", **tool["function"]} for tool in tools]
    return ResponsesRequest(model="m", input="?", tools=flat, **fields)


def harmony_grammar(make=chat_request, strict_tools=False, **fields):
    from vllm.parser.parser_manager import ParserManager

    from hf_copt.serving.server.parsing import answer_grammar

    parser = ParserManager.get_parser("openai", "openai_gptoss", enable_auto_tools=True, is_harmony=True)
    request = make(**fields)
    request = parser(load("gpt_oss")[1], request.tools).adjust_request(request=request)
    return answer_grammar(request, request.to_sampling_params(100, {}).structured_outputs, strict_tools)


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({"response_format": {"type": "json_object"}}, "{}"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}}, '{"left": 3}'),
        ({"structured_outputs": {"regex": "[0-9]+"}}, "42"),
    ],
)
def test_gpt_oss_s_grammar_starts_after_the_header_that_copt_has_written(fields, answer):
    import xgrammar

    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]))
    grammar = compiler.compile_structural_tag(harmony_grammar(**fields).structural_tag)
    texts = (answer, f"<|channel|>final json<|message|>{answer}", "words")
    assert [xgrammar.GrammarMatcher(grammar).accept_string(text) for text in texts] == [True, False, False]


@pytest.mark.parametrize("make", [chat_request, responses_request])
def test_gpt_oss_takes_ordinary_tools_one_at_a_time_and_refuses_a_grammar_of_calls(make):
    ordinary = [{"type": "function", "function": {"name": "report", "parameters": SCHEMA}}]
    single = {"tools": ordinary, "parallel_tool_calls": False}
    assert harmony_grammar(make, **single) is None
    for fields in ({"tools": TOOLS}, {"tool_choice": "required"}, {"strict_tools": True}):
        with pytest.raises(ValueError, match="one grammar for thinking and answer"):
            harmony_grammar(make, **single | fields)
    with pytest.raises(ValueError, match="one grammar for thinking and answer"):
        harmony_grammar(make, tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("hermes", '<tool_call>\n{"name": "report", "arguments": {"left": 3}}\n</tool_call>'),
        ("qwen3_coder", "<tool_call>\n<function=report>\n<parameter=left>\n3\n</parameter>\n</function>\n</tool_call>"),
    ],
)
def test_a_tool_call_that_the_model_chooses_is_read_from_the_answer_and_not_from_the_thinking(name, call):
    from hf_copt.serving.server.parsing import THOUGHT_END, reply_parser

    tokenizer, request = load(SMOL)[1], chat_request(tools=TOOLS, tool_choice="auto")
    args = SimpleNamespace(tool_call_parser=name, enable_auto_tool_choice=True, tool_strict_level=None)
    parser = reply_parser(args, SimpleNamespace(model="m", hf_config=SimpleNamespace(model_type="llama")))
    thought = f"Perhaps {call.replace('3', '2')}"
    whole = parser(tokenizer, request.tools).parse(thought + THOUGHT_END + call, request, enable_auto_tools=True)
    assert (whole[0], [(own.name, int(json.loads(own.arguments)["left"])) for own in whole[2]]) == (
        thought,
        [("report", 3)],
    )
    streaming, tokens = parser(tokenizer, request.tools), tokenizer.encode(call)
    pieces = [(thought + THOUGHT_END, [1]), *((tokenizer.decode([token]), [token]) for token in tokens), ("", [2])]
    deltas = [streaming.parse_delta(*piece, request, prompt_token_ids=[1], finished=not piece[0]) for piece in pieces]
    parts = [own.function.arguments or "" for delta in deltas if delta for own in delta.tool_calls]
    assert (deltas[0].reasoning, int(json.loads("".join(parts))["left"])) == (thought, 3)


def test_room_goes_by_priority_then_in_turn_and_one_who_leaves_keeps_none():
    from hf_copt.serving.server.runner import Room

    async def scene():
        room, order = Room(10), []

        async def enter(name, priority):
            await room.take(6, priority)
            order.append(name)
            await asyncio.sleep(0)
            room.give_back(6)

        await room.take(99, 0)  # one job always fits
        tasks = [asyncio.create_task(enter(*own)) for own in (("a", 5), ("b", 5), ("gone", 0), ("late", -1), ("c", 1))]
        await asyncio.sleep(0)
        tasks[2].cancel()
        room.give_back(99)
        tasks[3].cancel()  # it has just been given room
        await asyncio.wait(tasks, timeout=5)
        return order

    assert asyncio.run(scene()) == ["c", "a", "b"]


def test_a_confirmed_draft_is_streamed_once_as_the_answer_and_counted_once(toy_confirm):
    from vllm import SamplingParams

    from hf_copt.serving.server.choice import Choice
    from hf_copt.serving.server.metrics import tokens_by_phase
    from hf_copt.serving.server.parsing import THOUGHT_END

    tokenizer, (want,) = load("qwen3")[1], run("qwen3", [HARD], **CONFIRMING).traces
    rules = Rules(
        config=CoptConfig(**CONFIRMING),
        vocabulary=Vocabulary(tokenizer),
        max_new_tokens=160,
        end_ids=[tokenizer.eos_token_id],
    )
    row = make_row(0, encode(tokenizer, [HARD])["input_ids"][0].tolist(), rules, 500)
    choice, deltas = Choice(SimpleNamespace(row=row, params=SamplingParams())), []
    for token in want.raw_ids:
        row.advance(token)
        if due := row.due:
            sides = {name: [-1.0] * (side.scored + len(side.named)) for name, side in due.side_passes.items()}
            row.resolve(SpanScores([-1.0] * due.length, sides=sides))
        deltas += choice.deltas()
    *thought, answer = "".join(delta.text for delta in deltas).split(THOUGHT_END)
    assert ("".join(thought), answer, deltas[-1].finish_reason) == (want.thinking, want.draft, "stop")
    assert [token for delta in deltas for token in delta.token_ids] == row.transcript.ids
    spent = tokens_by_phase(row.trace())
    assert (spent["rejected_draft"], spent["answer"]) == (0, want.answer_tokens)
