"""One exchange, as each kind of log has it, gives one problem."""

import contextlib
import copy
import csv
import json
import random

import pytest

from hf_copt.evaluation.data import DataOptions, Problems
from hf_copt.evaluation.graders.grader import Grader
from hf_copt.evaluation.measures.groups import find_groups

SCHEMA = {"type": "object", "properties": {"stop": {"type": "integer"}}}
FUNCTION = {"name": "bus", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
SYSTEM, ASKED = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "When?"}
CALL = {"id": "c1", "type": "function", "function": {"name": "bus", "arguments": {"stop": 4}}}
CALLED = {"role": "assistant", "content": "I will look.", "tool_calls": [CALL], "reasoning_content": "Ask it."}
RESULT = {"role": "tool", "content": "7 min", "tool_call_id": "c1"}
CHAT = [SYSTEM, ASKED, CALLED, RESULT]
REPLY = {"role": "assistant", "content": "Seven"}
SPELT = '<tool_call>{"name": "bus", "arguments": {"stop": 4}}</tool_call>'


def text(words, kind="text"):
    return [{"type": kind, "text": words}]


OPENAI = {"model": "m", "messages": CHAT, "tools": TOOLS}
COMPLETION = {"id": "x", "choices": [{"index": 0, "message": REPLY | {"reasoning": "So.", "refusal": None}}]}
USE = {"type": "tool_use", "id": "c1", "name": "bus", "input": {"stop": 4}}
ANTHROPIC = {
    "system": text("Be brief."),
    "tools": [{"name": "bus", "input_schema": SCHEMA}],
    "messages": [
        ASKED,
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Ask it."}, *text("I will look."), USE]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": text("7 min")}]},
    ],
}
MESSAGE = {"type": "message", "role": "assistant", "content": [{"type": "thinking", "thinking": "So."}, *text("Seven")]}
ITEM = {"type": "function_call", "id": "fc_9", "call_id": "c1", "name": "bus", "arguments": '{"stop": 4}'}
RESPONSES = {
    "instructions": "Be brief.",
    "tools": [FUNCTION],
    "input": [
        {"role": "user", "content": text("When?", "input_text")},
        {"type": "reasoning", "id": "rs_1", "summary": text("Ask it.", "summary_text")},
        {"type": "message", "role": "assistant", "status": "completed", "content": text("I will look.", "output_text")},
        ITEM,
        {"type": "function_call_output", "call_id": "c1", "output": "7 min"},
    ],
}
OUTPUT = [{"type": "reasoning", "summary": []}, MESSAGE | {"content": text("Seven", "output_text")}]
LOGS = {
    "chat": {"messages": [*CHAT, REPLY], "tools": TOOLS},
    "inline thought": {"messages": [*CHAT, REPLY | {"content": "<think>\nSo.\n</think>\n\nSeven"}], "tools": TOOLS},
    "request and response": {"request": OPENAI, "response": COMPLETION},
    "merged": OPENAI | COMPLETION,
    "batch": {"custom_id": "1", "body": OPENAI, "response": {"status_code": 200, "body": COMPLETION}},
    "nested": {"request": {"headers": {}, "body": OPENAI}, "answer": "Seven"},
    "trace": {"id": "1", "input": OPENAI, "output": REPLY},
    "anthropic": {"request": ANTHROPIC, "response": MESSAGE},
    "anthropic batch": {"params": ANTHROPIC, "result": {"type": "succeeded", "message": MESSAGE}},
    "responses": {"request": RESPONSES, "response": {"object": "response", "output": OUTPUT}},
    "responses, flat": RESPONSES | {"output": OUTPUT, "prompt": None, "conversation": None},
    "prompt and completion": {"prompt": CHAT, "completion": [REPLY], "functions": [FUNCTION]},
    "bfcl": {"question": [CHAT], "function": [FUNCTION], "ground_truth": "Seven"},
}


def only(data, **options):
    problems = Problems([data] if isinstance(data, dict) else data, DataOptions(**options))
    (problem,) = problems
    return problem, " ".join(problems.reading_cautions)


def as_csv(folder, row):
    with (path := folder / "log.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [row, [cell if isinstance(cell, str | None) else json.dumps(cell) for cell in row.values()]]
        )
    return path


@pytest.mark.parametrize("layout", LOGS)
def test_every_layout_gives_the_same_problem_from_python_json_and_csv(tmp_path, layout):
    (path := tmp_path / "log.jsonl").write_text(json.dumps(LOGS[layout]))
    for data in (LOGS[layout], path, as_csv(tmp_path, LOGS[layout])):
        problem, cautions = only(data)
        assert (problem.messages, problem.tools, problem.answer, cautions) == (CHAT, TOOLS, "Seven", "")


def test_sharegpt_and_openais_older_calls_have_no_ids():
    call = {"name": "bus", "arguments": '{"stop": 4}'}
    turns = {"human": "When?", "function_call": json.dumps(call), "observation": "7 min", "gpt": "Seven"}
    older = [{"role": "assistant", "content": None, "function_call": call}, {"role": "function", "content": "7 min"}]
    called = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL["function"]}]}
    for chat in ([{"from": role, "value": said} for role, said in turns.items()], [ASKED, *older, REPLY]):
        problem, _ = only({"conversations": chat, "system": "Be brief.", "tools": "[]"})
        assert problem.messages == [SYSTEM, ASKED, called, {"role": "tool", "content": "7 min"}]
        assert problem.answer == "Seven"


def test_flags_take_paths_through_objects_lists_and_json_text(tmp_path):
    row = {"log": {"sent": OPENAI, "got": [{"text": "Six"}, {"text": "Seven"}], "tags": {"topic": "bus"}}}
    flat = {"log.sent.messages": CHAT, "log.sent.tools": TOOLS, "log.got": row["log"]["got"], "log.tags.topic": "bus"}
    for each in (row, flat):
        for data in (each, as_csv(tmp_path, each)):
            problem, _ = only(data, question_column="log.sent.messages", answer_column="Log.got[1].text")
            assert (problem.messages, problem.tools, problem.answer) == (CHAT, TOOLS, "Seven")
            assert find_groups("log.tags.topic", [problem.columns])[0][0]["value"] == "bus"
    assert only(row, template="On the {log.tags.topic}?")[0].question == "On the bus?"
    with pytest.raises(ValueError, match=r"Did you mean 'log\.sent\.messages'"):
        only(row, question_column="log.sent.mesages")
    with pytest.raises(ValueError, match="counts from the end"):
        only(row, question_column="log.sent", answer_column="log.got.-1.text")


@pytest.mark.parametrize(
    "answer",
    [
        USE,
        [ITEM],
        json.dumps([CALL]),
        {"name": "bus", "args": {"stop": 4}},
        {"role": "assistant", "content": [*text("I will look."), USE]},
        {"tool_calls": [CALL]},
        "[bus(stop=4)]",
        ["bus(stop=4)"],
    ],
)
def test_an_expected_call_keeps_its_arguments(answer):
    assert only({"question": "When?", "tools": TOOLS, "answer": answer})[0].answer == SPELT


@pytest.mark.parametrize(
    ("arguments", "right"),
    [('"stop": 4', True), ('"stop": 5, "at": {"h": 9}', True), ('"stop": 6', False), ('"at": {"h": 9}', False)],
)
def test_bfcl_accepts_any_listed_value(arguments, right):
    truth = json.dumps([{"bus": {"stop": [4, 5], "at": ["", {"h": [8, 9]}]}}])
    problem, _ = only({"question": [[ASKED]], "function": FUNCTION, "ground_truth": truth})
    assert Grader("exact").correct(SPELT.replace('"stop": 4', arguments), problem.answer) is right


@pytest.mark.parametrize(
    "thought", ["<think>So.</think>", "So.\n</think>\n", "[THINK]So.[/THINK]", "<thinking>\n</thinking>"]
)
def test_a_thought_is_no_part_of_an_answer(thought):
    assert only({"question": "When?", "output": f"{thought}Seven"})[0].answer == "Seven"


@pytest.mark.parametrize(
    "row",
    [
        {"question": "[1, 2]", "answer": '{"type": "refusal"}'},
        {"question": '{"query": "When?"}', "answer": '{"function": "sin"}'},
        {"question": f"{json.dumps([ASKED])} Is that valid?", "answer": "It ends with `</think>` there."},
        {"question": "Which?", "answer": '{"name": "Ann", "role": "user"}', "function": "x^2", "system": "renal"},
        {"question": "When?", "response": "Seven"},
    ],
)
def test_text_that_only_resembles_a_log_stays_as_it_is(row):
    problem, _ = only(row)
    assert (problem.messages, problem.tools) == ([{"role": "user", "content": row["question"]}], [])
    assert problem.answer == row.get("answer")


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"body": OPENAI | {"temperature": 0, "tool_choice": "auto", "seed": None}}, "'body.temperature', 'body.tool_"),
        ({"model": "m", "input": "When?", "text": {"format": {"type": "text"}}}, "'text' are not applied"),
        ({"messages": CHAT, "system": "Be kind."}, "does not see 'system'"),
        ({"messages": [ASKED | {"name": "Ann"}]}, "leaves out a message's 'name' (row 1)"),
        ({"input": [ASKED, {"type": "reasoning", "encrypted_content": "x"}, ITEM, RESULT]}, "encrypted reasoning"),
        ({"messages": [ASKED, REPLY], "answer": "7"}, "last message, since 'answer' gives the answer"),
    ],
)
def test_what_is_not_used_is_named(row, said):
    assert said in only(row)[1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input": repr([ASKED])}, "holds messages or calls, but is not JSON"),
        ({"request": json.dumps(OPENAI)[:-9]}, "holds messages or calls, but is not JSON"),
        ({"input": [ASKED], "output": repr(REPLY)}, "holds messages or calls, but is not JSON"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "a part of type 'image_url'"),
        ({"input": json.dumps([ASKED]).replace(" ", "\xa0")}, "holds messages or calls, but is not JSON"),
        ({"input": "When?", "output": repr([CALL])}, "holds messages or calls, but is not JSON"),
        ({"input": [{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "document"}]}]}, "'document'"),
        ({"model": "m", "input": "When?", "previous_response_id": "r0"}, "not see 'previous_response_id'"),
        ({"input": json.dumps([ASKED | {"role": "customer"}])}, "whose role is 'customer'"),
        ({"input": "When?", "response": MESSAGE | {"stop_reason": "max_tokens"}}, "ran out of tokens"),
        ({"messages": [ASKED, REPLY], "label": "good"}, "'label' could be the answer, or a rating"),
        ({"question": [[ASKED], [ASKED]]}, "2 lists of turns"),
        ({"messages": [ASKED, {"role": "assistant", "content": "", "reasoning": "So."}]}, "logged reply is empty"),
        ({"custom_id": "1", "response": {"body": COMPLETION}}, "no column holds the question"),
        ({"request": "timed out", "response": COMPLETION}, "'request' holds no request in JSON"),
        ({"input": {"Frage": "Wann?"}}, r"--question-column: \['input.Frage'"),
        ({"question": "When?", "tools": TOOLS, "answer": "bus(4)"}, "Name each argument"),
    ],
)
def test_what_cannot_be_read_is_refused(row, message):
    with pytest.raises(ValueError, match=f"row 1: .*{message}"):
        only(row)


def test_a_damaged_log_is_read_or_refused_but_never_crashes():
    rng, read = random.Random(0), 0
    junk = [None, 0, True, "", "x", "{}", [], [[]], [1], ["x"], {}, {"a": 1}, {"type": []}, [USE], ASKED, ITEM, TOOLS]
    for _ in range(1500):
        holder = row = copy.deepcopy(rng.choice(list(LOGS.values())))
        while True:
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (isinstance(holder[key], dict | list) and holder[key]) or rng.random() < 0.2:
                break
            holder = holder[key]
        holder[key] = copy.deepcopy(rng.choice(junk))
        with contextlib.suppress(ValueError):
            problem, _ = only(row)
            assert all(isinstance(message["content"], str) for message in problem.messages)
            read += 1
    assert read > 500
