"""Situations that users of thinking budgets, stop strings and streamers run into, with a scripted model."""

import threading
import warnings

import pytest
import torch
from scripted import CHATML, EOS, HARMONY, HARMONY_PROMPT, Recorder, byte_tokenizer, model, say
from transformers import TextIteratorStreamer

import hf_copt
from hf_copt import GenerationGuard

TURN = {"draft": "\n\nmaybe", "thinking": "\nhmm\n</think>", "answer": "\n\nsure"}
REPLY = "<think>\nhmm\n</think>\n\nsure" + EOS
ENDLESS = {"draft": "maybe", "thinking": "x" * 500, "answer": "sure"}
LOOP = "Let me check again. " * 40


# Budgets and empty answers


def test_thinking_closes_at_its_cap_and_an_answer_follows():
    out = say(ENDLESS, max_thinking_tokens=32)
    assert out.reply == f"<think>{'x' * 32}\n</think>\n\nsure{EOS}"
    assert (out.trace.thinking_tokens, out.trace.thinking_end, out.trace.completed) == (32, "max_thinking_tokens", True)


def test_the_reserve_closes_thinking_in_time_for_an_answer():
    out = say(ENDLESS | {"answer": "y" * 99})
    assert out.reply.endswith("x\n</think>\n\n" + "y" * 16)
    assert (out.new.shape[1], out.trace.thinking_end, out.trace.finish_reason) == (200, "budget", "token_limit")
    assert say(ENDLESS | {"answer": "y" * 99}, min_answer_tokens=50).trace.answer == "y" * 50


def test_a_rejected_draft_is_not_charged_unless_the_budget_is_the_references():
    long = {"draft": "d" * 20, "thinking": "t" * 38 + "</think>", "answer": "sure"}
    assert say(long, max_new_tokens=60).trace.completed
    assert say(long, max_new_tokens=60, ensure_answer=False).trace.total_tokens == 61


@pytest.mark.parametrize("tokens", [("<think>", "</think>"), ()], ids=["single tokens", "spelt out"])
@pytest.mark.parametrize("marker", ["<think>", "</think>"])
def test_markers_cannot_be_completed_in_a_draft_or_an_answer(marker, tokens):
    options = {"tokenizer": byte_tokenizer(tokens), "thinking_format": "qwen3", "max_thinking_tokens": 3}
    for reject in (True, False):
        reply = say(ENDLESS | {"draft": "a" + marker, "answer": "b" + marker}, reject=reject, **options).reply
        assert (reply.count("<think>"), reply.count("</think>")) == (1, 1)


def test_a_tool_call_in_thinking_follows_the_close_marker_and_outlasts_the_cap():
    call = '{"name": "add", "arguments": {}}'
    out = say({"draft": "maybe", "thinking": "hm<tool_call>", "answer": call}, max_thinking_tokens=8)
    assert out.reply == f"<think>hm\n</think>\n\n<tool_call>{call}{EOS}"
    assert (out.trace.answer, out.trace.thinking_end) == ("<tool_call>" + call, "tool_call")


def test_a_cap_in_the_middle_of_a_russian_sentence_forces_the_whole_closing_sequence():
    out = say({"draft": "maybe", "thinking": "Сначала посчитаем всё", "answer": "итак"}, max_thinking_tokens=17)
    assert out.reply.endswith("\n</think>\n\n" + "итак" + EOS)
    assert (out.trace.thinking[:7], out.trace.thinking_end) == ("Сначала", "max_thinking_tokens")


def test_a_blank_draft_is_rejected_and_an_answer_cannot_be_blank():
    out = say({"draft": "\n\n", "thinking": "hm</think>", "answer": "\n\n"}, reject=False)
    assert (out.trace.verdict, out.trace.answer) == ("blank", ".")


def test_a_draft_stands_with_one_warning_when_there_is_no_room_to_think():
    script = {"draft": "d" * 12, "thinking": "hm</think>", "answer": "sure"}
    with pytest.warns(UserWarning, match="max_new_tokens=36 or more") as caught:
        out = say(script, script, max_new_tokens=35)
    assert (len(caught), out.trace.verdict, out.trace.answer) == (1, "budget", "d" * 12)
    assert say(script, max_new_tokens=36).trace.answer == "sure"
    with pytest.warns(UserWarning, match="no room to think"):
        assert say(script, max_new_tokens=20, draft_max_new_tokens=8).trace.answer == "d" * 12


@pytest.mark.parametrize("budget", [1, 3, 5])
def test_a_tiny_budget_is_no_error(budget):
    out = say(TURN, max_new_tokens=budget)
    assert (out.new.shape[1], out.trace.finish_reason) == (budget, "token_limit")
    assert "<think>\n\n</think>\n\nmaybe".startswith(out.reply)


def test_minimum_and_maximum_lengths_count_returned_tokens():
    assert say(TURN, TURN | {"draft": "no"}, reject=False, min_new_tokens=12).new.shape[1] == 13
    assert say(TURN, min_new_tokens=20).new.shape[1] == 21
    assert say(TURN | {"thinking": "hm" + EOS}, min_new_tokens=20).trace.thinking == "hm"
    width = len(byte_tokenizer().encode(CHATML))
    assert say(ENDLESS | {"answer": "y" * 99}, max_new_tokens=None, max_length=width + 50).new.shape[1] == 50


# Stop strings and constraints


def test_a_stop_string_ends_a_draft_or_an_answer_but_not_thinking():
    script = {"draft": "no Question: x", "thinking": "Question: hm</think>", "answer": "yes Question: y"}
    out = say(script, stop_strings="Question:")
    assert out.reply == "<think>Question: hm</think>yes Question:"
    assert (out.trace.draft, out.trace.finish_reason) == ("no Question:", "stop")
    assert say(script, stop_strings=["Question:"], reject=False).reply.endswith("</think>no Question:")


def test_blank_lines_stop_nothing_until_there_is_text():
    script = {"draft": "\n\nno\n\nx", "thinking": "a\n\nb</think>", "answer": "\n\n\n\nyes\n\ny"}
    assert say(script, stop_strings="\n\n").reply == "<think>a\n\nb</think>\n\n\n\nyes\n\n"
    assert say(script, stop_strings="\n\n", reject=False).trace.answer == "no"


def test_a_stop_string_may_be_split_inside_a_character():
    assert say({"draft": "да。нет"}, stop_strings="。", reject=False).trace.answer == "да。"


@pytest.mark.parametrize("stateful", [False, True])
def test_a_constraint_binds_the_draft_and_the_answer_from_a_clean_start(stateful):
    tokenizer = byte_tokenizer()
    target, width = tokenizer.encode('{"n": 7}' + EOS), len(tokenizer.encode(CHATML))

    def allowed(row, ids):
        assert ids[width:].tolist() == target[: len(ids) - width]
        return [target[len(ids) - width]]

    def factory():
        remaining = list(target)
        return lambda ids, scores: scores.masked_fill(torch.arange(280) != remaining.pop(0), -torch.inf)

    options = {"constraint_factory": factory} if stateful else {"prefix_allowed_tokens_fn": allowed}
    out = say(TURN, TURN | {"thinking": "free text</think>"}, **options)
    assert out.replies[1] == '<think>free text</think>\n\n{"n": 7}' + EOS
    assert tokenizer.decode(out.trace.raw_ids).startswith('</think>\n\n{"n": 7}')


# Loops


def test_a_loop_rejects_a_draft_closes_thinking_and_ends_an_answer():
    guard = GenerationGuard()
    scripts = [TURN | {"answer": "    sure", phase: LOOP} for phase in ("draft", "thinking", "answer")]
    draft, thinking, answer = say(*scripts, stopping_criteria=[guard], max_new_tokens=900).traces
    assert (draft.verdict, draft.answer, draft.completed) == ("loop", "sure", True)
    assert (thinking.thinking_end, thinking.answer, thinking.completed) == ("loop", "sure", True)
    assert (answer.finish_reason, answer.answer[:19], answer.completed) == ("repeated_block", LOOP[:19], False)
    assert guard.reasons == [None, None, "repeated_block"]


# Streaming and cancelling


def test_the_stream_holds_exactly_the_returned_tokens():
    streamer = TextIteratorStreamer(byte_tokenizer(), skip_prompt=True, timeout=5)
    assert say(TURN, streamer=streamer).reply == "".join(streamer) == REPLY


@pytest.mark.parametrize("step", [0, 3, 9, 14, 18])
def test_an_error_at_any_step_ends_the_stream_and_leaves_the_model_usable(step):
    streamer, errors, passes = TextIteratorStreamer(byte_tokenizer(), timeout=20), [], iter(range(step))

    def fail(*_):
        if next(passes, None) is None:
            raise MemoryError

    def work():
        with pytest.raises(MemoryError) as error:
            say(TURN, streamer=streamer)
        errors.append(error)

    with model().lm_head.register_forward_hook(fail):
        thread = threading.Thread(target=work)
        thread.start()
        streamed = "".join(streamer)
        thread.join()
    assert errors
    assert (CHATML + REPLY).startswith(streamed)
    assert say(TURN).reply == REPLY


class CancelAfter:
    def __init__(self, calls):
        self.calls, self.widths = calls, set()

    def __call__(self, ids, scores):
        self.calls -= 1
        self.widths.add(ids.shape[1])
        return self.calls < 0


@pytest.mark.parametrize(
    ("calls", "reply"),
    [(4, "<think>\n\n</think>\n\nma"), (11, "<think>\nh\n</think>\n\nmaybe")],
    ids=["draft", "thinking"],
)
def test_a_cancel_works_without_seeing_tokens(calls, reply):
    cancel, streamer = CancelAfter(calls), Recorder()
    out = say(TURN, stopping_criteria=[cancel], streamer=streamer)
    assert (out.reply, out.trace.finish_reason, len(cancel.widths)) == (reply, "cancelled", 1)
    assert torch.equal(streamer.tokens()[:, -out.new.shape[1] :], out.new)
    assert streamer.ends == 1


@pytest.mark.parametrize("options", [{"max_time": 1e-9}, {"stopping_criteria": [GenerationGuard(max_seconds=1e-9)]}])
def test_a_deadline_works_before_there_is_an_answer(options):
    assert say(TURN, **options).trace.finish_reason == "time_limit"


# End tokens and templates


@pytest.mark.parametrize("end", [EOS, "<pad>"])
def test_either_end_token_closes_thinking_and_ends_a_draft_or_an_answer(end):
    script = {"draft": "maybe" + end, "thinking": "hm" + end, "answer": "sure" + end + "more"}
    out = say(script, eos_token_id=[258, 256])
    assert byte_tokenizer().decode(out.new[0]) == "<think>hm\n</think>\n\nsure" + end
    assert (out.trace.draft, out.trace.thinking_end, out.trace.finish_reason) == ("maybe", "end_token", "eos")


def test_a_prompt_that_opens_thinking_gets_no_second_marker():
    assert say(TURN, prompt=CHATML + "<think>\n").reply == REPLY.removeprefix("<think>")


@pytest.mark.parametrize("tail", ["<think>\n\n</think>\n\n", "The answer"])
def test_a_prompt_past_the_start_of_the_turn_is_continued_plainly_with_one_warning(tail):
    with pytest.warns(UserWarning, match="without CopT") as caught:
        out = say({"answer": "sure"}, {"answer": "yes"}, prompt=CHATML + tail)
    assert (out.replies, out.trace.verdict, len(caught)) == (["sure" + EOS, "yes" + EOS], "no_draft", 1)


def test_markers_in_earlier_turns_and_in_the_users_text_change_nothing():
    earlier = CHATML + "<think>\nold</think>\n\nreply<|im_end|>\n"
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert say(TURN, prompt=earlier + CHATML.replace("QUESTION", "what is <think>")).reply == REPLY


def test_plain_returns_only_the_answer_without_leading_whitespace():
    script = {"draft": " maybe", "thinking": " hm\n\nFinal answer:", "answer": "  sure"}
    options = {"tokenizer": byte_tokenizer((" m", "\n\nF"))}
    out = say(script, **options)
    assert (out.reply, out.trace.thinking, out.trace.draft) == ("sure" + EOS, "hm", "maybe")
    assert say(script, reject=False, **options).reply == "maybe" + EOS


# Criteria and processors


class StopOn:
    """Like the criteria of lm-eval and smolagents, it remembers a match for good."""

    def __init__(self, text):
        self.text, self.seen, self.done = text, [], {}

    def __call__(self, ids, scores):
        texts = [byte_tokenizer().decode(row).removeprefix(CHATML) for row in ids]
        self.seen.append(texts)
        for row, text in enumerate(texts):
            self.done[row] = self.done.get(row, False) or self.text in text
        return torch.tensor(list(self.done.values()))


def test_criteria_see_only_answers_and_cut_an_accepted_draft_where_they_stop():
    criterion, streamer = StopOn("!"), Recorder()
    scripts = {"draft": "a!bcdef"}, {"draft": "no!" * 9, "thinking": "hm!</think>", "answer": "\n\nyes!z"}
    out = say(*scripts, reject=False, draft_max_new_tokens=10, stopping_criteria=[criterion], streamer=streamer)
    assert out.replies == ["<think>\n\n</think>a!", "<think>hm!</think>\n\nyes!"]
    assert [(trace.answer, trace.answer_tokens) for trace in out.traces] == [("a!", 2), ("yes!", 5)]
    assert [texts[1] for texts in criterion.seen if texts[1]] == ["y", "ye", "yes", "yes!"]
    assert torch.equal(streamer.tokens()[:, -out.new.shape[1] :], out.new)


def test_a_criterion_that_is_true_of_the_bare_prompt_waits_for_the_answer():
    out = say(TURN, stopping_criteria=[lambda ids, scores: True])
    assert (out.reply, out.trace.finish_reason) == ("<think>\nhmm\n</think>\n\ns", "stop")


def test_a_finished_row_is_padded_while_another_thinks():
    out = say({"draft": "a"}, TURN, gate=lambda draft: draft.row, tau_a=0.5)
    assert byte_tokenizer().decode(out.new[0]).startswith("<think>\n\n</think>a" + EOS + "<pad>")
    assert out.replies[1] == REPLY


def test_events_tell_the_raw_stream_the_verdict_and_each_chunk():
    out = say({"draft": "a"}, TURN)
    events = [event for event in out.events if event.row == 1]
    tokens = [event for event in events if isinstance(event, hf_copt.TokenEvent)]
    assert [event.token_id for event in tokens] == out.traces[1].raw_ids
    for phase, text in (("draft", "maybe"), ("thinking", "hmm"), ("answer", "sure")):
        assert (
            byte_tokenizer().decode([e.token_id for e in tokens if e.phase == phase and not e.marker]).strip() == text
        )
    assert [e.kappa_r for e in events if isinstance(e, hf_copt.ChunkEvent)] == out.traces[1].kappa_r
    assert hf_copt.VerdictEvent(1, False, "score", out.traces[1].kappa_a) in events
    assert events[-1] == hf_copt.TraceEvent(1, out.traces[1])


# gpt-oss and tools

TOOLS_PROMPT = "<|start|>developer<|message|># Tools\n\nnamespace functions {}<|end|>" + HARMONY_PROMPT
CALL = "commentary to=functions.add<|message|>{}<|call|>"


def test_a_gpt_oss_draft_may_be_a_tool_call_only_if_the_prompt_offers_tools():
    options = {"tokenizer": byte_tokenizer(HARMONY), "reject": False}
    out = say({"draft": CALL + "more"}, {"draft": "finalsure"}, prompt=TOOLS_PROMPT, **options)
    assert out.replies[0] == "<|channel|>" + CALL
    assert out.replies[1].startswith("<|channel|>final<|message|>")
    assert out.trace.completed
    assert say({"draft": CALL}, prompt=HARMONY_PROMPT, **options).reply.startswith("<|channel|>final<|message|>")


def test_gpt_oss_may_leave_thinking_for_a_tool_call_that_no_cap_cuts():
    thinking = "hm<|end|><|start|>assistant<|channel|>"
    script = {"draft": "maybe", "thinking": thinking + "commentary", "answer": CALL.removeprefix("commentary")}
    out = say(script, prompt=HARMONY_PROMPT, tokenizer=byte_tokenizer(HARMONY), max_thinking_tokens=20)
    assert out.reply == "<|channel|>analysis<|message|>" + thinking + CALL
    assert (out.trace.thinking, out.trace.thinking_end, out.trace.completed) == ("hm", "tool_call", True)


def test_a_forced_close_completes_a_marker_that_the_model_has_begun():
    script = {"draft": "maybe", "thinking": "hm<|end|><|start|>xxxx", "answer": "sure"}
    out = say(script, prompt=HARMONY_PROMPT, tokenizer=byte_tokenizer(HARMONY), max_thinking_tokens=4)
    assert out.reply.endswith("|>hm<|end|><|start|>assistant<|channel|>final<|message|>sure" + EOS)
    assert out.trace.thinking == "hm"


def test_a_veto_reaches_past_warpers_that_left_only_the_vetoed_token():
    out = say(TURN | {"answer": "</think>"}, do_sample=True, top_h=0.4)
    assert out.reply == "<think>\nhmm\n</think>." + EOS


def test_a_tool_calls_opener_does_not_escape_a_constraint():
    one, width = byte_tokenizer().encode("1"), len(byte_tokenizer().encode(CHATML))
    out = say(
        {"draft": "", "thinking": "hm<tool_call>", "answer": "free"},
        prefix_allowed_tokens_fn=lambda row, ids: one if len(ids) < width + 2 else [258],
    )
    assert out.reply == "<think>hm\n</think>\n\n11" + EOS


def test_a_blank_plain_draft_is_bound_by_the_budget():
    out = say({"draft": " " * 99}, tokenizer=byte_tokenizer(()), max_new_tokens=10)
    assert (out.trace.draft_tokens, out.trace.finish_reason) == (10, "token_limit")
