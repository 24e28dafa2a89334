"""A row gives the answer that the model means, whole and in its own form. No model is needed."""

import math
import re

import pytest
from scripted import CHATML, EOS, HARMONY, HARMONY_PROMPT, TOKENS, byte_tokenizer

from hf_copt import CoptConfig, VerdictEvent
from hf_copt.common.prompting import prompt_ids
from hf_copt.core.formats.turns import EARLY_EXIT_TEXT
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.gates import SpanScores
from hf_copt.core.rows.hedging import catch_up, fork
from hf_copt.core.rows.rules import Rules
from hf_copt.core.rows.setup import make_row

SINGLE, SPELT = Vocabulary(byte_tokenizer()), Vocabulary(byte_tokenizer(()))
GPT_OSS = {"vocabulary": Vocabulary(byte_tokenizer(HARMONY)), "prompt": HARMONY_PROMPT, "thinking_format": "gpt_oss"}
either_spelling = pytest.mark.parametrize("vocabulary", [SINGLE, SPELT], ids=["single tokens", "spelt out"])


def new_row(budget=1000, prompt=CHATML, vocabulary=SINGLE, events=None, **options):
    config = CoptConfig(**{"thinking_format": "qwen3"} | options)
    on_event = None if events is None else events.append
    rules = Rules(config=config, vocabulary=vocabulary, max_new_tokens=budget, end_ids=[258], on_event=on_event)
    return make_row(0, vocabulary.encode(prompt), rules, 10_000)


def write(row, text, logprob=0.0):
    """Offer the row `text`, and give each token this log-probability. Returns whether no token was vetoed."""
    for token in row.rules.vocabulary.encode(text):
        while row.next_choice().forced:
            row.advance(0)
        if row.next_choice().vetoes(token):
            return False
        row.advance(token)
        if due := row.due:
            row.resolve(SpanScores([logprob] * due.length, [logprob] * due.replayed))
    return True


def returned(row):
    return row.rules.vocabulary.decode(row.transcript.ids)


# One-word answers


@pytest.mark.parametrize("lead", ["", "\n\n", " "])
@pytest.mark.parametrize("word", ["A", "B.", "**C**", "Negative", "42", "是"])
@pytest.mark.parametrize("probability", [0.25, 0.9])
def test_a_one_word_draft_is_scored_by_its_probability(lead, word, probability):
    row = new_row()
    write(row, lead + word + EOS, math.log(probability) / len(word.encode()))
    assert row.draft.score == pytest.approx(-math.log(probability))
    assert (row.draft.verdict, row.rejected, row.draft.kappa or 0) == ("score", probability < 0.5, 0)


@pytest.mark.parametrize(("text", "ensure"), [("It is A", True), ("海" * 30, True), ("A", False), ("\n\nA", False)])
def test_any_other_draft_and_the_published_method_keep_kappa(text, ensure):
    row = new_row(ensure_answer=ensure)
    write(row, text + EOS, -2.0)
    assert row.trace().accepted and row.trace().score == row.trace().kappa_a


# Quoted markers

QUOTES = [
    "Replies have `%s` in them.",
    "Split at ``%s``.",
    'It writes "%s" first.',
    "Use text.split('%s')[1].",
    'Send {"text": "a\\n%s"}.',
    "The %s tag.",
    "A tag (%s) marks it.",
    "It is **%s**.",
    "它以%s开头。",
    "So:\n```xml\n%s\n```\nThat is all.",
    "Like this: ```py\nx = 1\n%s\n```",
]


@either_spelling
@pytest.mark.parametrize("marker", ["<think>", "</think>", "<tool_call>"])
def test_a_quoted_marker_is_text_in_every_phase(vocabulary, marker):
    for quote in QUOTES:
        text, row = quote % marker, new_row(vocabulary=vocabulary, tau_a=-1)
        assert write(row, f"{text}{EOS}{text}</think>{text}{EOS}"), text
        trace = row.trace()
        assert (trace.draft, trace.thinking, trace.answer, trace.thinking_end) == (text, text, text, "model")


@pytest.mark.parametrize("text", ["In <think>...</think> tags.", "In <think>some words</think> tags."])
def test_a_pair_of_markers_is_quoted_whole(text):
    row, example = new_row(draft=False), "The form is:\n<think>\nsteps\n</think>\nanswer"
    assert write(row, f"{text}</think>{example}{EOS}")
    assert (row.trace().thinking, row.trace().answer) == (text, example)


@either_spelling
@pytest.mark.parametrize(
    "before",
    [
        *("", "Done.", "Done. ", "Done\n", "done", "It is 4 ", 'Say "yes"', "Say 'yes'", "It is **4**", 'It is 5".'),
        *("Use `x`", "```\nx\n```", "So: ```py\nx\n```\n", "A ``` fence.\n", "One ` sign.\n", "完了。"),
    ],
)
def test_a_marker_that_is_not_quoted_is_real(vocabulary, before):
    for marker, end in (("</think>", "model"), ("<tool_call>", "tool_call")):
        row = new_row(vocabulary=vocabulary, draft=False)
        write(row, before + marker)
        assert (row.thinking.end, row.thinking.text) == (end, before.strip())
    assert not write(new_row(vocabulary=vocabulary), before + "<think>")
    assert not write(new_row(vocabulary=vocabulary), before + "</think>")


def test_an_opener_that_has_a_token_but_is_spelt_out_leaves_nothing_in_the_thought():
    row = new_row(draft=False)
    for part in ("hm\n<tool", "_call>", "{}" + EOS):
        write(row, part)
    assert (row.trace().thinking, row.trace().answer) == ("hm", "<tool_call>{}")


def test_a_thought_about_the_open_marker_still_ends():
    row = new_row(draft=False)
    write(row, "They ask what <think> is for. Tell them.</think>")
    assert row.thinking.end == "model"


def test_the_published_method_knows_no_quotes():
    row = new_row(draft=False, ensure_answer=False)
    write(row, "The `</think>")
    assert row.thinking.end == "model"


@either_spelling
@pytest.mark.parametrize(
    ("offer", "call"),
    [
        ("Write calls in <tool_call> tags.", '<tool_call>{"name": "add"}</tool_call>'),
        ('Use the format {"name": function name, "parameters": ...}.', '{"name": "add", "parameters": {}}'),
    ],
)
def test_a_plain_model_may_leave_thinking_for_a_tool_call(vocabulary, offer, call):
    row = new_row(prompt=offer + CHATML, vocabulary=vocabulary, thinking_format="plain", draft=False)
    write(row, f" I need `{call[:8]}`.\n{call}{EOS}")
    assert (returned(row), row.trace().thinking, row.thinking.end) == (call + EOS, f"I need `{call[:8]}`.", "tool_call")


# gpt-oss's headers

HEADER = "<|end|><|start|>assistant<|channel|>final"


@pytest.mark.parametrize("kind", ["", " json", " <|constrain|>json", "<|constrain|>JSON"])
def test_a_final_channel_with_a_content_type_ends_thinking(kind):
    row = new_row(draft=False, **GPT_OSS)
    write(row, f"It is {HEADER}{kind}<|message|>{{}}{EOS}")
    trace = row.trace()
    assert (trace.thinking, trace.answer, trace.thinking_end, trace.thinking_tokens) == ("It is", "{}", "model", 6)


def test_a_cap_inside_such_a_header_completes_it():
    row = new_row(draft=False, max_thinking_tokens=len(GPT_OSS["vocabulary"].encode(f"hm{HEADER} json")), **GPT_OSS)
    write(row, f"hm{HEADER} json{{}}{EOS}")
    assert (returned(row).partition("hm")[2], row.trace().thinking) == (f"{HEADER} json<|message|>{{}}{EOS}", "hm")


@pytest.mark.parametrize("tag", ["<|end|>", "<|start|>", "<|channel|>", "<|message|>"])
def test_no_part_of_a_header_gets_into_a_draft_or_an_answer_unless_quoted(tag):
    assert not write(new_row(**GPT_OSS), f"It is {tag}")
    assert not write(new_row(draft=False, **GPT_OSS), f"hm{HEADER}<|message|>12{tag}")
    assert write(new_row(**GPT_OSS), f"It is `{tag}`")


# What the template says of thinking

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHAT = [{"role": "user", "content": "What is <think> or <|think|> or [THINK]?"}]


def templated(template, name="", arguments=(), **options):
    vocabulary = Vocabulary(byte_tokenizer(TOKENS, template))
    vocabulary.tokenizer.name_or_path = name
    prompt = vocabulary.decode(prompt_ids(vocabulary, CHAT, dict(arguments)))
    return new_row(prompt=prompt, vocabulary=vocabulary, **{"thinking_format": None} | options)


@pytest.mark.parametrize(
    ("tail", "drafts"),
    [
        ("<|im_start|>assistant\n<think>", False),
        ("<\uff5cAssistant\uff5c>{# </think> #}", False),
        ("<|im_start|>assistant\n{# </think> #}", True),
        ("<|im_start|>assistant\n<think>{{ '</think>' if enable_thinking is false }}", True),
        ("<\uff5cAssistant\uff5c>{{ '<think>' if thinking else '</think>' }}", True),
        ("<|im_start|>assistant\n<think>{{ '</think>' if '/no_think' in messages[0].content }}", True),
        ("<|im_start|>assistant\n<think>{{ '</think>' if reasoning_effort == 'none' }}", True),
    ],
)
def test_a_model_that_can_only_think_makes_no_draft(tail, drafts):
    assert templated(TURNS + tail).phase == ("draft" if drafts else "thinking")
    for insisting in ({"draft": True}, {"ensure_answer": False}, {"tau_a": math.inf}):
        assert templated(TURNS + tail, **insisting).phase == "draft"


@pytest.mark.parametrize(
    "template",
    [
        "{{ '<think></think>' if thinking }}<|start_of_role|>user%s<|start_of_role|>assistant<|end_of_role|>",
        "{{ '<|think|>' if enable_thinking }}{# <channel|> #}<|turn>user%s{{ '<|turn>model\\n' }}",
        "{{ '[THINK][/THINK]' if thinking }}[INST]%s[/INST]",
    ],
    ids=["granite", "gemma", "mistral"],
)
def test_thinking_that_the_system_message_leaves_off_stays_off(template):
    template %= "{{ messages[-1].content }}"
    assert templated(template).phase == "draft"
    for switch in ("thinking", "enable_thinking"):
        row = templated(template, arguments={switch: False})
        write(row, "Seven" + EOS)
        assert row.continues and returned(row) == "Seven" + EOS
    assert templated(template, arguments={"thinking": False}, ensure_answer=False).phase == "draft"


@pytest.mark.parametrize("name", ["Qwen/Qwen3-4B-%s", "/hub/models--Qwen--Qwen3-4B-%s/snapshots/eb25fbe4/"])
def test_an_instruct_model_is_known_in_a_snapshot_folder(name):
    template = TURNS + "<|im_start|>assistant\n{# </think> #}"
    assert [templated(template, name % kind).markers.format.name for kind in ("Instruct", "Base")] == ["plain", "qwen3"]


# Long drafts and short budgets


@pytest.mark.parametrize("budget", [130, 1000])
def test_a_sound_draft_is_judged_at_its_cap_and_finishes(budget):
    row = new_row(budget, gate="logprob", draft_max_new_tokens=100)
    write(row, "d" * 120 + EOS, -0.1)
    trace = row.trace()
    assert (trace.answer, trace.accepted, trace.verdict, trace.completed) == ("d" * 120, True, "score", True)


@pytest.mark.parametrize(
    ("options", "logprob", "verdict"),
    [({"gate": "logprob"}, -2.0, "score"), ({}, 0.0, "cap"), ({"gate": "logprob", "ensure_answer": False}, 0.0, "cap")],
)
def test_a_draft_is_rejected_at_its_cap_by_its_score_or_by_the_paper_s_rule(options, logprob, verdict):
    row = new_row(draft_max_new_tokens=100, **options)
    write(row, "d" * 100, logprob)
    assert (row.just_rejected, row.draft.verdict) == (True, verdict)


@pytest.mark.parametrize("length", [20, 350, 600, 950])
def test_a_rejected_draft_is_followed_by_a_thought_and_room_for_as_long_an_answer(length):
    row = new_row(1024, gate="logprob")
    write(row, "d" * length + EOS, -2.0)
    while row.phase == "thinking":
        write(row, "t")
    write(row, "a" * length + EOS)
    trace = row.trace()
    assert (trace.answer, trace.completed) == ("a" * length, True) and trace.thinking_tokens >= 64


@pytest.mark.parametrize("options", [{"draft_max_new_tokens": 0}, {"gate": "kappa"}, {}])
def test_a_draft_that_stands_for_lack_of_room_is_whole_and_has_not_passed(options):
    events = []
    row = new_row(130, events=events, **{"gate": "logprob", "tau_a": -1, "draft_max_new_tokens": 100} | options)
    write(row, "d" * 120 + EOS, -2.0)
    trace = row.trace()
    assert (trace.answer, trace.draft, trace.verdict, trace.completed) == ("d" * 120, "d" * 120, "budget", True)
    assert [(e.accepted, e.verdict) for e in events if isinstance(e, VerdictEvent)] == [(False, "budget")]
    assert not trace.accepted and (trace.draft_tokens, trace.answer_tokens) == (120, 120)
    assert row.draft.budget_wanted > 130


@pytest.mark.parametrize(("length", "kept"), [(60, True), (130, False)])
def test_a_hedge_is_dropped_if_it_has_thought_into_the_room_of_a_long_answer(length, kept):
    row = new_row(200, gate="logprob", hedge=True)
    write(fork(row), "t" * length)
    write(row, "d" * length + EOS, -2.0)
    assert (row.rejected, catch_up(row)) == (True, kept)


def test_the_wrap_up_asks_for_no_form_of_its_own():
    assert not re.search("step|expla|working|result|start with|brief|short", EARLY_EXIT_TEXT["wrap_up"])
