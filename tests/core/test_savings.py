"""Early exit, hedges, giving up and early verdicts, with no model."""

import math
import random

import pytest
from scripted import CHATML, EOS, HARMONY, HARMONY_PROMPT, byte_tokenizer

from hf_copt import CoptConfig, CoptTrace, VerdictEvent
from hf_copt.core.formats.turns import EARLY_EXIT_TEXT
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.gates import SpanScores
from hf_copt.core.in_force import config_for, options_in_force
from hf_copt.core.presets import Model, model_preset
from hf_copt.core.rows.hedging import catch_up, fork, hedge_due
from hf_copt.core.rows.rules import Rules
from hf_copt.core.rows.setup import make_row

VOCABULARY = Vocabulary(byte_tokenizer())
WORDS = {"question": "ok?", "wrap_up": "Done."}  # so that a side pass is due after 12 tokens
PARAGRAPH = "twelve bytes\n\n"


def replies(no_log_odds):
    """To either question. The byte tokenizer has two spellings of yes, and two of no."""
    return [0.0, 0.0, no_log_odds, no_log_odds]


SURE, UNSURE = (SpanScores([], sides={"exit": replies(odds)}) for odds in (-3.0, 3.0))


def new_row(budget=1000, prompt=CHATML, vocabulary=VOCABULARY, rules=(), **options):
    config = CoptConfig(**{"thinking_format": "qwen3", "gate": "logprob", "early_exit_text": WORDS} | options)
    settings = Rules(config=config, vocabulary=vocabulary, max_new_tokens=budget, end_ids=[258], **dict(rules))
    return make_row(0, vocabulary.encode(prompt), settings, 10_000)


def write(row, text):
    while row.next_choice().forced:
        row.advance(0)
    for token in row.rules.vocabulary.encode(text):
        assert not row.due
        row.advance(token)


def returned(row):
    return row.rules.vocabulary.decode(row.transcript.ids)


def test_a_thought_is_asked_at_paragraph_ends_and_closed_once_it_is_sure():
    row = new_row(draft=False, early_exit=True)
    write(row, "short\n\n" + PARAGRAPH)
    assert VOCABULARY.decode(row.due.side_passes["exit"].tokens) == "\n\nok?"
    row.resolve(UNSURE)
    write(row, "soon\n\n" + PARAGRAPH)
    row.resolve(SURE)
    write(row, "4" + EOS)
    assert returned(row) == f"<think>short\n\n{PARAGRAPH}soon\n\n{PARAGRAPH}Done.\n</think>\n\n4{EOS}"
    trace = row.trace()
    assert (trace.verdict, trace.thinking_end, trace.answer, trace.side_tokens) == ("no_draft", "confident", "4", 8)
    assert trace.readiness == [(19, pytest.approx(0.0474, abs=1e-4)), (37, pytest.approx(0.9526, abs=1e-4))]
    assert CoptTrace.from_dict(trace.to_dict()) == trace


@pytest.mark.parametrize(("threshold", "stops"), [(True, False), (0, True), (0.04, True), (0.05, False), (1, False)])
def test_a_lower_threshold_stops_sooner(threshold, stops):
    row = new_row(draft=False, early_exit=threshold)
    write(row, PARAGRAPH)
    row.resolve(UNSURE)
    assert (row.phase == "answer") == stops


def test_a_code_block_is_not_interrupted():
    row = new_row(draft=False, early_exit=True)
    write(row, f"```py\n{PARAGRAPH}{PARAGRAPH}```\n\n")
    assert row.due


def test_a_thought_that_may_end_in_a_tool_channel_is_left_alone():
    harmony = {"vocabulary": Vocabulary(byte_tokenizer((*HARMONY, "\n\n"))), "thinking_format": "gpt_oss"}
    for tools, asked in (("", True), ("# Tools", False)):
        row = new_row(prompt=tools + HARMONY_PROMPT, draft=False, early_exit=True, **harmony)
        write(row, PARAGRAPH)
        assert bool(row.due) == asked


@pytest.mark.parametrize(("wrap_up", "closing"), [(True, "\n\nDone.\n</think>"), (None, "\n</think>")])
@pytest.mark.parametrize("cap", [{"max_thinking_tokens": 5}, {"budget": 60}])
def test_wrap_up_ends_a_capped_thought_and_leaves_the_answer_its_reserve(cap, wrap_up, closing):
    row = new_row(draft=False, wrap_up=wrap_up, **cap)
    while row.phase == "thinking":
        write(row, "t")
    assert returned(row).endswith(f"t{closing}\n\n")
    assert len(row.transcript.ids) == 60 - 16 or "budget" not in cap


def test_a_draft_is_given_up_by_its_running_score():
    row = new_row(give_up=0.3)
    write(row, "d" * 128)
    row.resolve(SpanScores([-0.25] * row.due.length))
    write(row, "d" * 32)
    assert (row.due.start, row.due.length) == (129, 32)
    row.resolve(SpanScores([-0.75] * 32))
    write(row, "t</think>a" + EOS)
    trace = row.trace()
    assert (trace.verdict, trace.answer, trace.running_scores) == ("gave_up", "a", [(128, 0.25), (160, 0.35)])


def test_a_draft_whose_start_passes_is_streamed_past_its_cap():
    events = []
    row = new_row(judge_after=3, draft_max_new_tokens=5, rules={"streaming": True, "on_event": events.append})
    write(row, "abc")
    assert returned(row) == ""
    row.resolve(SpanScores([-0.1] * 3))
    write(row, "defg")
    assert returned(row).endswith("</think>abcdefg") and not row.done
    write(row, EOS)
    assert (row.trace().answer, row.trace().accepted, row.trace().draft_steps) == ("abcdefg", True, 9)
    assert [event.verdict for event in events if isinstance(event, VerdictEvent)] == ["score"]


def test_a_draft_whose_start_fails_is_rejected_there():
    row = new_row(judge_after=3)
    write(row, "abc")
    row.resolve(SpanScores([-2.0] * 3))
    assert (row.just_rejected, returned(row)) == (True, "<think>")


def test_a_gate_function_sees_the_prompt():
    row = new_row(gate=lambda draft: draft.text not in draft.prompt)
    write(row, "QUESTION" + EOS)
    row.resolve(SpanScores([0.0] * 8))
    assert row.trace().accepted


def play(row, seed):
    """Run a row and any hedge in lockstep on a model whose choices follow from what it sees. Returns the steps."""
    pieces = VOCABULARY.encode("x" * 20 + "\n\n" * 4 + "</think>" + EOS)

    def step(each):
        rng = random.Random(f"{seed} {each.past_draft} {each.history}")
        each.advance(next(token for token in rng.sample(pieces, len(pieces)) if not each.next_choice().vetoes(token)))
        if each.due:
            each.resolve(
                SpanScores(
                    [-rng.random()] * each.due.length,
                    sides=dict.fromkeys(each.due.side_passes, replies(rng.gauss(1, 1))),
                )
            )

    for steps in range(1, 1000):
        hedge = fork(row) if hedge_due(row) else row.hedge
        step(row)
        if hedge and not hedge.done:
            step(hedge)
        catch_up(row)
        if row.done:
            return steps
    raise AssertionError("The row never ended.")


def test_a_hedge_changes_nothing_but_the_wait():
    seen = set()
    for seed in range(500):
        rng = random.Random(seed)
        options = {
            "budget": rng.choice([5, 25, 30, 40, 90, 200]),
            "draft_max_new_tokens": rng.choice([0, 8, 30]),
            "early_exit": rng.choice([None, True]),
            "wrap_up": rng.choice([None, True]),
            "judge_after": rng.choice([None, None, 6]),
            "max_thinking_tokens": rng.choice([None, None, 4]),
        }
        events, late = ([], []), rng.choice([True, True, 5])
        plain = new_row(rules={"on_event": events[0].append}, **options)
        hedged = new_row(rules={"on_event": events[1].append}, hedge=late, **options)
        total, steps = play(plain, seed), play(hedged, seed)
        want, got = plain.trace(), hedged.trace()
        assert vars(got) | {"hedged_tokens": 0, "dropped_tokens": 0} == vars(want), seed
        assert (events[0], plain.transcript.ids, got.steps) == (events[1], hedged.transcript.ids, steps), seed
        if late is True:
            assert steps == max(want.draft_steps, total - want.draft_steps), seed
        seen.add((got.accepted, got.hedged_tokens > 0, got.dropped_tokens > 0))
    assert seen >= {(True, False, True), (False, True, False)}


def fast(name="a/model", vocabulary=VOCABULARY, stored=(), **options):
    return options_in_force(name, vocabulary, [{"preset": "fast", **options}], stored, False)


def test_fast_is_a_mix_that_gives_way_to_options_and_to_the_call():
    config = fast()
    assert (config.gate, config.hedge, config.confirm, config.wrap_up) == ("mixed", "auto", True, True)
    assert (config.tau_a, config.early_exit, config.show_draft) == (0.1, None, "never")
    assert fast("HuggingFaceTB/SmolLM3-3B") == config
    assert not fast(show_draft="adaptive").confirm and not fast(draft=False).confirm
    assert fast("Qwen/Qwen3-8B").gate == "mixed"
    assert fast(draft=False).hedge is None
    assert not fast(show_draft="adaptive").hedge and not fast(show_draft="adaptive", hedge="auto").hedge
    assert (fast(confirm=False).confirm, fast(tau_a=0.5).tau_a) == (False, 0.5)
    assert fast(stored=[{"confirm": 0.1, "tau_a": 5.0, "max_thinking_tokens": 7}]) == fast(max_thinking_tokens=7)
    auto = config_for("a/model", VOCABULARY, [{"preset": "auto"}], advise=False)
    assert (auto.hedge, auto.confirm, auto.tau_a) == (None, None, 0.1)


@pytest.mark.parametrize(("can_self_check", "gate", "tau_a"), [(True, "mixed", 0.1), (False, "logprob", 0.15)])
def test_each_gate_of_fast_has_its_own_threshold(can_self_check, gate, tau_a):
    options = model_preset("fast", {}, Model("a/model", can_self_check, True, True), advise=False)
    assert (options["gate"], options["tau_a"]) == (gate, tau_a)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hedge": True, "show_draft": "adaptive"}, "show_draft='never'"),
        ({"confirm": True, "show_draft": "adaptive"}, "show_draft='never'"),
        ({"confirm": 80}, "a probability between 0 and 1"),
        ({"hedge": 1.5}, "`hedge` must be a whole number"),
        ({"early_exit": "yes"}, "`early_exit` must be a number"),
        ({"give_up": True}, "`give_up` must be a number"),
        ({"give_up": math.nan}, "`give_up` must be a number"),
        ({"judge_after": 0}, "at least 1"),
        ({"draft": 0}, "True or False"),
        ({"early_exit_text": {"qestion": "?"}}, "Did you mean 'question'"),
        ({"early_exit_text": EARLY_EXIT_TEXT | {"after": ""}}, "after=''"),
    ],
)
def test_a_wrong_value_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        config_for("a/model", VOCABULARY, [options])
