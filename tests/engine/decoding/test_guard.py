import random
import time

import pytest
import torch
from scripted import CHATML, Script, byte_tokenizer, model
from testbed import EASY, HARD, OPTIONS, encode, load

from hf_copt import GenerationGuard, generate_bounded

PARAGRAPH = "".join(random.Random(0).choices("abcdefghij klmnop", k=300))
BOX = "+" + "-" * 78 + "+\n" + ("|" + " " * 78 + "|\n") * 6 + "+" + "-" * 78 + "+"


def stopped_after(text, prompt="Q", guard=None):
    """How many bytes of `text` the guard lets through, or `None` for all."""
    guard, ids = guard or GenerationGuard(), torch.tensor([list((prompt + text).encode())])
    widths = range(len(prompt) + 1, ids.shape[1] + 1)
    return next((width - len(prompt) for width in widths if guard(ids[:, :width], None).item()), None)


@pytest.mark.parametrize("text", ["-" * 80, "|---" * 12 + "|", BOX, ("=" * 80 + "\nA title\n") * 4, PARAGRAPH * 2])
def test_rulers_tables_and_boxes_pass(text):
    assert stopped_after(f"Here it is:\n{text}\nThat is all.") is None


@pytest.mark.parametrize("columns", [4, 7])
def test_a_table_of_any_length_passes_if_its_rows_differ(columns):
    divider = "├" + "┼".join(["─────"] * columns) + "┤\n"
    rows = ("│" + "│".join(f"{a * b:^5}" for b in range(1, columns + 1)) + "│\n" for a in range(1, 30))
    assert stopped_after(divider.join(rows)) is None


def test_reset_forgets_a_stop():
    guard = GenerationGuard()
    assert stopped_after("-" * 200, guard=guard) and guard.reason == "repeated_block"
    guard.reset()
    assert guard.reason is None


@pytest.mark.parametrize(
    ("text", "latest"),
    [
        ("-" * 999, 144),
        ("Let me check again. " * 50, 176),
        (PARAGRAPH * 40, 656),
        (("|" + " " * 78 + "|\n") * 40, 1100),
    ],
)
def test_endless_repetition_is_caught_after_a_few_copies(text, latest):
    assert 144 <= stopped_after(text) <= latest


def test_the_prompt_never_counts_and_the_rule_has_options():
    assert stopped_after(PARAGRAPH, prompt=PARAGRAPH * 4) is None
    assert stopped_after("abcd" * 9, guard=GenerationGuard(check_every=1, block_size=4, repeats=2)) == 8
    assert stopped_after(PARAGRAPH * 9, guard=GenerationGuard(window=500)) is None


def test_a_deadline_is_on_the_monotonic_clock_and_starts_over_with_each_call(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    guard, ids = GenerationGuard(max_seconds=5), torch.arange(9)[None]
    assert not guard(ids[:, :3], None)
    clock[0] = 6
    assert guard(ids[:, :4], None)
    assert guard.reason == "time_limit"
    assert not guard(ids[:, 1:], None)
    assert guard.reason is None


def scripted_inputs(*answers):
    tokenizer = byte_tokenizer()
    inputs = tokenizer([CHATML] * len(answers), return_tensors="pt", return_token_type_ids=False)
    return tokenizer, inputs, [Script(tokenizer, [{"answer": answer} for answer in answers])]


def test_with_stock_generate_padding_is_no_loop_and_a_continuation_is_a_new_call():
    _, inputs, script = scripted_inputs("done", "again " * 99)
    guard = GenerationGuard()
    first = model().generate(**inputs, logits_processor=script, stopping_criteria=[guard], max_new_tokens=400)
    assert guard.reasons == [None, "repeated_block"]
    with pytest.raises(ValueError, match="Read `reasons`"):
        _ = guard.reason
    options = {"attention_mask": torch.ones_like(first), "stopping_criteria": [guard], "min_new_tokens": 20}
    assert model().generate(first, **options, max_new_tokens=20).shape[1] == first.shape[1] + 20
    assert guard.reasons == [None, None]


@pytest.mark.parametrize("options", [{"max_seconds": 0}, {"check_every": 0}, {"repeats": 1}, {"window": 100}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GenerationGuard(**options)


@pytest.mark.parametrize("pad", [256, 258], ids=["own padding", "padded with the end token"])
def test_generate_bounded_reports_each_row_of_stock_generate(pad):
    tokenizer, inputs, script = scripted_inputs("done", "again " * 99, PARAGRAPH, "stop! more")

    def stop(ids, scores):
        return ids[:, -1] == tokenizer.encode("!")[0]

    options = {"logits_processor": script, "stopping_criteria": [stop], "pad_token_id": pad}
    rows = generate_bounded(model(), tokenizer, inputs, 200, **options)
    assert [(row["finish_reason"], row["completed"], row["output_tokens"]) for row in rows] == [
        ("eos", True, 5),
        ("repeated_block", False, 144),
        ("token_limit", False, 200),
        ("stop", True, 5),
    ]
    assert (rows[0]["text"], rows[0]["raw_output"], rows[1]["text"][:11]) == ("done", "done<|im_end|>", "again again")


def test_generate_bounded_gives_the_answer_under_copt_and_keeps_text_at_a_deadline():
    copt_model, tokenizer = load("qwen3")
    inputs = encode(tokenizer, [EASY, HARD])
    easy, hard = generate_bounded(copt_model, tokenizer, inputs, custom_generate="copt", **OPTIONS)
    assert (hard["text"], hard["completed"], easy["output_tokens"]) == ("the answer is 37.", True, 19)
    assert hard["raw_output"].startswith("<think>")
    late = generate_bounded(copt_model, tokenizer, inputs, max_seconds=1e-9)[0]
    assert (late["finish_reason"], late["completed"], late["raw_output"]) == ("time_limit", False, "<think>")


@pytest.mark.parametrize("options", [{"max_new_tokens": 0}, {"max_seconds": -1}, {"max_seconds": float("nan")}])
def test_budgets_must_be_positive(options):
    tokenizer, inputs, _ = scripted_inputs("")
    with pytest.raises(ValueError, match=next(iter(options))):
        generate_bounded(model(), tokenizer, inputs, **options)


def test_generate_bounded_keeps_every_token_of_assisted_decoding():
    trained, tokenizer = load("qwen3")
    plain, assisted = (
        generate_bounded(trained, tokenizer, encode(tokenizer, [HARD]), **options)[0] | {"seconds": 0}
        for options in ({}, {"prompt_lookup_num_tokens": 5})
    )
    assert assisted == plain
