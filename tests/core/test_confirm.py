"""Which drafts have a short result, and how a thought confirms one, with no model."""

import math

import pytest
from scripted import CHATML, EOS, byte_tokenizer

from hf_copt import ConfirmEvent, CoptConfig, CoptTrace
from hf_copt.core.formats.turns import RESULT_CUE
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.gates import SpanScores
from hf_copt.core.rows.rules import Rules
from hf_copt.core.rows.setup import make_row
from hf_copt.core.short_result import short_result

VOCABULARY = Vocabulary(byte_tokenizer())
DRAFT = "6 * 7 = 42\n\nSo it is 42."
PARAGRAPH = "t" * 130 + "\n\n"  # just long enough for a question


@pytest.mark.parametrize(
    ("draft", "result"),
    [
        ("So she has \\(\\boxed{1,600}\\) left.", "1600"),
        ("The final answer is:\n\n\\[\n\\boxed{\\frac{1}{2}}\n\\]", "\\frac{1}{2}"),
        ("\\boxed{\\text{Yes}}", "Yes"),
        ("Beavers fell trees. **Answer:** No", "No"),
        ("Plants need light, so the answer is (B).", "B"),
        ("It is sorted.\n\nAnswer: `[1, 2, 3]`", "[1, 2, 3]"),
        ("12 * $12.00 = $144.00.\n\nSo the total is $144.00.", "144"),
        ("-7", "-7"),
        ("", None),
        ("Good evening!", None),
        ("Subject: Leave on 3 May\n\nDear Sir,\n\nI am away for 2 + 1 = 3 days.\n\nRegards", None),
        ("```python\ndef dedupe(xs):\n    return [*{*xs}]\n```\n\nAnswer: 1", None),
        ("def one():\n    x = 1\n    return 1", None),
        ("int n = 3;\nn is 3", None),
        ('{"answer": 42}', None),
        ("A poem.\n\n\\boxed{The Long Night}", None),
        ("Answer: Paris", None),
        ("Answer: 第3章", None),
        ("Answer: dedupe(2)", None),
        ("Should cars be banned? I think the answer is no.", None),
        ("Yes, and here is how.", None),
        ("It all ended in 1984.", None),
        ("(a) \\boxed{3}\n(b) \\boxed{4}", None),
        ("Answer: 3\nAnswer: 4", None),
        ("1. 2 + 2 = 4\n2. 3 + 3 = 6", None),
        ("1 + 2 = 3 and 2 + 3 = 5.\nThere are 3 apples and 5 pears.", None),
        ("It is \\boxed{4}.\n\nAnd now the poem that you asked for.", None),
    ],
)
def test_only_a_value_that_concludes_a_draft_is_its_result(draft, result):
    assert short_result(draft) == result


def write(row, text):
    while row.next_choice().forced:
        row.advance(0)
    for token in VOCABULARY.encode(text):
        assert not row.due
        row.advance(token)


def reply(row, name, probability):
    """Reject any draft, and give the side pass of this `name`, if it is due, this probability."""
    side = row.due.side_passes.get(name)
    sides = {name: [math.log(probability)] + [0.0] * side.scored + [-math.inf] * (len(side.named) - 1)} if side else {}
    row.resolve(SpanScores([-9.0] * row.due.length, sides=sides))


def rejected(draft=DRAFT + EOS, own=1.0, budget=1000, rules=(), **options):
    config = CoptConfig(thinking_format="qwen3", gate="logprob", confirm=True, **options)
    settings = Rules(config=config, vocabulary=VOCABULARY, max_new_tokens=budget, end_ids=[258], **dict(rules))
    row = make_row(0, VOCABULARY.encode(CHATML), settings, 10_000)
    write(row, draft)
    reply(row, "result", own)
    assert row.rejected
    return row


def test_a_thought_that_agrees_ends_and_the_whole_draft_is_the_answer():
    events = []
    row = rejected(rules={"on_event": events.append})
    write(row, PARAGRAPH)
    assert VOCABULARY.decode(row.due.side_passes["confirm"].tokens) == f"\n\n</think>\n\n{RESULT_CUE}42"
    reply(row, "confirm", 0.79)
    write(row, PARAGRAPH)
    reply(row, "confirm", 0.81)
    assert VOCABULARY.decode(row.transcript.ids) == f"<think>{PARAGRAPH * 2}\n</think>\n\n{DRAFT}{EOS}"
    trace = row.trace()
    assert (trace.answer, trace.result, trace.accepted, trace.confirmed) == (DRAFT, "42", False, True)
    assert (trace.finish_reason, dict(trace.confirmations)) == ("eos", pytest.approx({131: 0.79, 262: 0.81}))
    assert [event.confirmed for event in events if isinstance(event, ConfirmEvent)] == [False, True]
    assert CoptTrace.from_dict(trace.to_dict()) == trace


def test_a_draft_that_ended_at_a_stop_string_ends_there_again():
    row = rejected("Answer: 4\n", rules={"stop_strings": ["\n"]})
    write(row, PARAGRAPH)
    reply(row, "confirm", 1.0)
    assert (row.trace().answer, row.trace().finish_reason) == ("Answer: 4", "stop")


@pytest.mark.parametrize(
    "case",
    [
        {"own": 0.7},  # the model does not take the number for its draft's answer
        {"draft": DRAFT, "draft_max_new_tokens": len(DRAFT) - 1},
        {"draft": DRAFT, "judge_after": len(DRAFT) - 1},
        {"draft": "<tool_call>f\nAnswer: 4" + EOS},
        {"draft": "d" * 140 + "\nAnswer: 4" + EOS},  # longer than the thought so far
        {"budget": 150, "min_answer_tokens": 2},  # it would no longer fit
        {"task_type": "math"},
    ],
    ids=str,
)
def test_a_thought_is_not_asked(case):
    row = rejected(**case)
    write(row, PARAGRAPH)
    assert row.phase == "thinking" and not row.due


def test_a_side_pass_that_was_skipped_costs_nothing():
    row = rejected()
    spent = row.state.side_tokens
    write(row, PARAGRAPH)
    row.resolve(SpanScores([]))
    assert spent > 0 and row.state.side_tokens == spent and row.phase == "thinking"
