"""smolagents' `TransformersModel`."""

import pytest
from testbed import EASY, HARD, MODELS, OPTIONS, load, run

import hf_copt

pytestmark = pytest.mark.hosts


def host(name, **options):
    from smolagents import TransformersModel

    return TransformersModel(str(MODELS / name), device_map="cpu", custom_generate="copt", **OPTIONS | options)


def messages(text):
    return [{"role": "user", "content": [{"type": "text", "text": text}]}]


def direct(name, text):
    out = run(name, [text])
    _, tokenizer = load(name)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    return tokenizer.decode(out.sequences[0, len(prompt["input_ids"]) :], skip_special_tokens=True)


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_replies_equal_the_direct_call_streamed_and_not(name):
    recorder = hf_copt.TraceRecorder()
    model = host(name, on_event=recorder)
    for text in (EASY, HARD):
        expected = direct(name, text)
        assert model.generate(messages(text)).content == expected
        assert "".join(delta.content for delta in model.generate_stream(messages(text))) == expected
    assert [trace.accepted for trace in recorder.traces] == [True, True, False, False]


@pytest.mark.parametrize("unmet", [" sum of", ",", "\n\n"])
def test_a_stop_sequence_sees_only_the_answer(unmet):
    """smolagents' criterion keeps all that it is shown. These stops are in the draft, the thinking or the markers."""
    recorder = hf_copt.TraceRecorder()
    model = host("qwen3", on_event=recorder)
    model.generate(messages(HARD), stop_sequences=[unmet, " answer is"])
    (trace,) = recorder.traces
    assert (trace.answer, trace.finish_reason) == ("the answer is", "stop")
    assert trace.thinking == run("qwen3", [HARD]).traces[0].thinking


def test_an_agent_runs_its_steps_through_copt():
    """The toy model writes no code, so the agent ends by asking it for a final answer."""
    from smolagents import CodeAgent

    recorder = hf_copt.TraceRecorder()
    agent = CodeAgent([], host("qwen3", on_event=recorder), max_steps=1, verbosity_level=-1)
    agent.prompt_templates["system_prompt"] = "sum"
    answer = agent.run(HARD)
    step, final = recorder.traces
    assert step.answer and step.answer in agent.memory.steps[1].model_output
    assert final.answer and final.answer in str(answer)
