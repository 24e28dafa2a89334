"""The phases of a row, driven by random tokens and budgets, with no model."""

import random

import pytest
from scripted import CHATML, EOS, HARMONY, HARMONY_PROMPT, TOKENS, byte_tokenizer

from hf_copt import CoptConfig
from hf_copt.core.formats.families import FORMATS
from hf_copt.core.formats.markers import encode_markers
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.gates import SpanScores
from hf_copt.core.rows.row import Row
from hf_copt.core.rows.rules import Rules
from hf_copt.core.rows.setup import make_row
from hf_copt.core.rows.state import ScoreRequest

SETUPS = {
    "qwen3": (CHATML, TOKENS),
    "qwen3_5": (CHATML + "<think>\n", TOKENS),
    "olmo3": (CHATML + "<think>", ()),
    "gpt_oss": (HARMONY_PROMPT, HARMONY),
    "plain": (CHATML, ()),
}


def drive(row, rng, words):
    """Drafts are written in "d" and the rest in "t", so that a leak shows."""
    vocabulary, queue = row.rules.vocabulary, []
    for _ in range(1000):
        if row.done:
            return
        if not queue:
            queue = vocabulary.encode(
                rng.choice(words) if rng.random() < 0.15 else "D" if row.phase == "draft" else "T"
            )
        token = queue.pop(0)
        if row.phase != "draft" and vocabulary.piece(token) == "D":
            continue
        if not row.next_choice().vetoes(token):
            row.advance(token)
            if row.due:
                assert 0 <= row.due.start <= row.due.start + row.due.replayed < len(row.raw)
                assert row.due.replayed or row.phase == "draft"
                assert row.due.start == row.state.anchor
                row.resolve(SpanScores([-1.0] * row.due.length, [-1 - rng.random()] * row.due.replayed))
    raise AssertionError("The row never ended.")


@pytest.mark.parametrize("name", SETUPS)
def test_the_returned_tokens_fit_the_budget_and_are_a_well_formed_turn(name):
    (prompt, tokens), fmt = SETUPS[name], FORMATS[name]
    vocabulary = Vocabulary(byte_tokenizer(tokens))
    markers, end = encode_markers(fmt, vocabulary, prompt, 300), vocabulary.tokenizer.eos_token_id
    words = [fmt.open_marker, fmt.close_marker, "<|im_end|>", "<|im_end|>", ". ", "\n\n", "#", *fmt.tool_call_openers]
    seen = set()
    for seed in range(400):
        rng = random.Random(seed)
        config = CoptConfig(
            tau_a=rng.choice([0.2, 0.5]),
            draft_max_new_tokens=rng.choice([0, 1, 5, 30]),
            max_thinking_tokens=rng.choice([None, None, 0, 7]),
            min_answer_tokens=rng.choice([None, 1, 9]),
            ensure_answer=rng.random() < 0.8,
            task_type=rng.choice(["default"] * 3 + ["math"]),
            show_draft=rng.choice(["adaptive", "never"]),
        )
        budget = rng.choice([1, 2, 5, 20, 40, 70, 120])
        options = {"stop_strings": rng.choice([(), ("#",)]), "constrained": rng.random() < 0.2}
        rules = Rules(config=config, vocabulary=vocabulary, max_new_tokens=budget, end_ids=[end], **options)
        row = Row(0, rules, markers, positions_left=10_000)
        drive(row, rng, words)

        trace, text = row.trace(), vocabulary.decode(row.transcript.ids)
        seen |= {trace.verdict, trace.finish_reason, trace.thinking_end}
        assert len(row.transcript.ids) <= budget, seed
        assert not row.rejected or "D" not in text, seed
        assert trace.answer in text, seed
        assert end not in row.transcript.ids[:-1], seed
        assert len(trace.kappa_r) == len(trace.visible), seed
        assert trace.answer or not trace.completed, seed
        if not (config.ensure_answer and trace.completed):
            continue
        if fmt.phrases:
            assert text == text.lstrip(), seed
            continue
        turn = prompt.rpartition(fmt.turn_header.strip())[2] + text
        counts = turn.count(fmt.open_marker), turn.count(fmt.close_marker)
        if name == "gpt_oss" and not row.rejected:
            assert turn.startswith(fmt.skip) and counts == (0, 0), seed
        else:
            assert counts == (1, 1) and turn.index(fmt.open_marker) < turn.index(fmt.close_marker), seed
    assert seen >= {"score", "cap", "budget", "eos", "stop", "token_limit", "model", "end_token", "max_thinking_tokens"}


def scripted_row(prompt=CHATML, **options):
    vocabulary = Vocabulary(byte_tokenizer())
    config = CoptConfig(thinking_format="qwen3", **options)
    rules = Rules(config=config, vocabulary=vocabulary, max_new_tokens=100, end_ids=[vocabulary.added[EOS]])
    return make_row(0, vocabulary.encode(prompt), rules, 10_000)


def write(row, text):
    """Take the forced tokens, and then those of `text`. Returns the forced ones as text."""
    forced = []
    while row.next_choice().forced:
        forced.append(row.advance(0))
    for token in row.rules.vocabulary.encode(text):
        assert row.advance(token) == token
    return row.rules.vocabulary.decode(forced)


def scores(kappa, request):
    return SpanScores([0.0] * request.length, [-kappa] * request.replayed)


def test_each_transition_of_a_rejected_draft():
    row = scripted_row()
    assert (write(row, "1234567" + EOS), row.phase, row.due) == ("</think>", "draft", ScoreRequest(1, 7, 6))
    row.resolve(scores(0.7, row.due))
    assert (row.phase, row.just_rejected, row.chunks.size, row.history) == ("thinking", True, 2, [])
    assert (write(row, "ab"), row.due) == ("<think>", ScoreRequest(9, 3, 2))
    row.resolve(scores(0.3, row.due))
    assert (row.state.visible, row.chunks.switches, row.state.anchor) == (True, [11], 11)
    write(row, "c</think>")
    row.resolve(scores(0.4, row.due))
    assert (row.phase, row.state.visible, row.next_choice().vetoes(row.rules.end_ids[0])) == ("answer", False, True)
    write(row, "x" + EOS)
    trace = row.trace()
    assert (trace.draft, trace.thinking, trace.answer, trace.finish_reason) == ("1234567", "abc", "x", "eos")
    assert (trace.score, trace.kappa_r) == (pytest.approx(0.7), pytest.approx([0.3, 0.4]))


def test_each_transition_of_an_accepted_draft():
    row = scripted_row(CHATML + "<think>\n", gate="logprob")
    write(row, "7" + EOS)
    assert (row.due, row.transcript.ids) == (ScoreRequest(1, 1), [])
    row.resolve(SpanScores([-0.25]))
    assert (row.done, row.rules.vocabulary.decode(row.transcript.ids)) == (True, "\n</think>7" + EOS)


def test_each_transition_of_a_capped_draft_and_capped_thinking():
    row = scripted_row(draft_max_new_tokens=2, max_thinking_tokens=1, show_draft="never")
    write(row, "12")
    assert (row.draft.verdict, row.due, row.phase) == ("cap", None, "thinking")
    assert (write(row, "a"), row.phase) == ("<think>", "answer")
    assert write(row, "x") == "\n</think>\n\n"
    row.interrupt("cancelled")
    assert (row.trace().answer, row.trace().thinking_end) == ("x", "max_thinking_tokens")


@pytest.mark.parametrize(
    ("draft", "ending"),
    [("commentary to=functions.f<|message|>{}<|call|>", "{}<|call|>"), ("final<|message|>ok" + EOS, "ok<|end|>")],
)
def test_gpt_oss_s_self_check_follows_the_token_that_ends_such_a_message(draft, ending):
    template = "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    tokenizer = byte_tokenizer(HARMONY, template + "<|start|>assistant")
    config = CoptConfig(gate="self_check", tau_a=0.1, thinking_format="gpt_oss")
    rules = Rules(config=config, vocabulary=Vocabulary(tokenizer), max_new_tokens=500, end_ids=[tokenizer.eos_token_id])
    row = make_row(0, tokenizer.encode("<|start|>developer<|message|># Tools<|end|><|start|>assistant"), rules, 1000)
    for token in tokenizer.encode("<|channel|>" + draft):
        row.advance(token)
    assert f"{ending}<|start|>user<|message|>Is your" in tokenizer.decode(
        [*row.raw[:-1], *row.due.side_passes["self_check"].tokens]
    )
