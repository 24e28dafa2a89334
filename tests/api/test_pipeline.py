"""The task `copt-text-generation`."""

import itertools
import json
from dataclasses import replace

import pytest
import torch
from scripted import CHATML, Recorder, byte_tokenizer
from testbed import CONFIRMING, EASY, HARD, MIXED, MODELS, OPTIONS, encode, load, run, usual
from transformers import pipeline
from transformers.pipelines.pt_utils import KeyDataset

from hf_copt.api import pipeline as task
from hf_copt.engine.replies import Reply

TASK = "copt-text-generation"
CALLS = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
        | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


def chat(question):
    return [{"role": "user", "content": question}]


def make(name="qwen3", **options):
    model, tokenizer = load(name)
    return pipeline(TASK, model, tokenizer=tokenizer, **OPTIONS | options)


def test_results_come_in_order_with_the_answer_alone_as_content(name):
    results = make(name, batch_size=2)([chat(question) for question in MIXED])
    assert any(trace.accepted for trace in usual(name)) and any(trace.thinking for trace in usual(name))
    for question, (result,), trace in zip(MIXED, results, usual(name), strict=True):
        reply = {"role": "assistant", "content": trace.answer, "reasoning_content": trace.thinking}
        assert result["generated_text"] == [*chat(question), reply]
        assert (result["finish_reason"], result["trace"].raw_ids) == ("eos", trace.raw_ids)


def test_it_loads_by_name_leaves_room_to_think_and_saves_no_code(tmp_path):
    pipe = pipeline(TASK, str(MODELS / "qwen3"), draft=False)
    assert pipe(chat(EASY), min_new_tokens=300, ensure_answer=False)[0]["trace"].total_tokens > 256
    pipe.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.py")) and "custom_pipelines" not in json.loads(
        (tmp_path / "config.json").read_text()
    )


def test_strings_new_text_and_tokens_have_the_shapes_of_text_generation():
    pipe, (trace,) = make(), usual("qwen3", [HARD])
    text = pipe.tokenizer.apply_chat_template(chat(HARD), add_generation_prompt=True, tokenize=False)
    (full,), (new,) = pipe(text), pipe(chat(HARD), return_full_text=False)
    assert (full["generated_text"], new["generated_text"]) == (text + trace.answer, trace.answer)
    assert full["reasoning_content"] == new["reasoning_content"] == trace.thinking
    assert pipe(text, return_tensors=True)[0]["generated_token_ids"] == run("qwen3", [HARD]).sequences[0].tolist()
    assert pipe(chat(EASY), stop_sequence=" is")[0]["generated_text"][-1]["content"] == "the sum of a b is"
    assert pipe(text, padding="max_length", max_length=60)[0]["trace"].raw_ids == trace.raw_ids
    assert pipe([]) == []


def test_each_prompt_gets_its_own_sequences():
    results = make(batch_size=3)([chat(EASY), chat(HARD)], do_sample=True, top_k=1, num_return_sequences=2)
    answers = [[record["trace"].raw_ids for record in result] for result in results]
    assert answers == [[trace.raw_ids] * 2 for trace in usual("qwen3", [EASY, HARD])]


@pytest.mark.filterwarnings("ignore:A prompt has closed")
def test_a_final_message_is_continued():
    pipe = make("qwen3")
    (result,) = pipe([*chat(EASY), {"role": "assistant", "content": "<think></think>the sum of"}])
    _, last = result["generated_text"]
    assert last["content"] == "<think></think>the sum of " + result["trace"].answer
    assert result["trace"].answer.startswith("a b is")


@pytest.mark.parametrize("kind", ["generator", "data set"])
def test_generators_and_data_sets_are_read_lazily(kind):
    read = []

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            read.append(index)
            return {"chat": chat(MIXED[index % 5])}

    source = KeyDataset(Rows(), "chat") if kind == "data set" else (Rows()[n]["chat"] for n in itertools.count())
    results = make(batch_size=2)(source)
    assert read == []
    answers = [result["trace"].answer for (result,) in itertools.islice(results, 7)]
    assert answers == [trace.answer for trace in usual("qwen3") * 2][:7] and len(read) < 20


def test_one_call_turns_copt_off():
    pipe = make(tau_a=float("inf"), max_thinking_tokens=2)
    inputs = encode(pipe.tokenizer, [EASY])
    (off,) = pipe(chat(EASY), copt_enabled=False, return_tensors=True)
    assert off["generated_token_ids"] == pipe.model.generate(**inputs, max_new_tokens=160)[0].tolist()
    assert off["trace"].thinking and pipe(chat(EASY))[0]["trace"].accepted


def test_a_streamer_follows_one_prompt():
    streamer = Recorder()
    (result,) = make()(chat(HARD), streamer=streamer, return_tensors=True)
    assert streamer.tokens().tolist() == [result["generated_token_ids"]]


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        ([chat(EASY)] * 3, {"streamer": Recorder(), "batch_size": 2}, "`streamer`"),
        (chat(EASY), {"num_workers": 2}, "`num_workers`"),
        (chat(EASY), {"max_running_rows": 2}, "`batch_size`"),
        (chat(EASY), {"batch_size": 0}, "`batch_size`"),
        (chat(EASY), {"tau_A": 1}, "tau_a"),
        (chat(EASY), {"copt_enabled": False, "preset": "fast"}, "no effect"),
        ([{"question": EASY}], {}, "KeyDataset"),
        (chat(EASY), {"output_scores": True}, "`output_scores`"),
        (chat(EASY), {"tools": [{"type": "function"}]}, "no place for tools"),
        (7, {}, "not a int"),
    ],
)
def test_bad_input_names_its_cause(inputs, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        make()(inputs, **options)


CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


def message_for(answer, monkeypatch):
    pipe, (trace,) = make(), usual("qwen3", [EASY])
    pipe.tokenizer = tokenizer = byte_tokenizer()
    monkeypatch.setattr(tokenizer, "response_template", CALLS, raising=False)
    reply = Reply(0, tokenizer.encode(f"<think></think>{answer}<|im_end|>"), replace(trace, answer=answer))
    return pipe._record(task.Chat(chat("Hi")), tokenizer.encode(CHATML), reply)["generated_text"][-1]


def test_a_tool_call_is_parsed(monkeypatch):
    message = message_for(f"Adding.{CALL}", monkeypatch)
    assert message["tool_calls"] == [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]
    assert message["content"] == "Adding."


@pytest.mark.filterwarnings("ignore:A reply's tool call is malformed")
@pytest.mark.parametrize(
    "answer", ['<tool_call>{"name": </tool_call>', f"Like so:\n```\n{CALL}\n```", f"Use `{CALL}`."]
)
def test_a_malformed_or_quoted_call_stays_text(answer, monkeypatch):
    assert message_for(answer, monkeypatch) == {"role": "assistant", "content": answer, "reasoning_content": ""}


def test_a_confirmed_draft_is_the_content(toy_confirm):
    (result,) = make(**CONFIRMING)(chat(HARD))
    trace, reply = result["trace"], result["generated_text"][-1]
    assert trace.confirmed and (reply["content"], reply["reasoning_content"]) == (trace.draft, trace.thinking)
