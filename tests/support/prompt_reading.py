"""What the tests of shared and cached prompts have in common."""

import random
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from slow_reference import assert_same
from testbed import load
from tiny_models import end_drafts

from hf_copt.engine import running
from hf_copt.engine.prefill import model_state, prefiller


@pytest.fixture
def free_passes(monkeypatch):
    """Any saving repays a pass, so that short prompts take the paths of long ones."""
    monkeypatch.setitem(prefiller.MIN_SAVED_TOKENS, "cpu", 1)


def text(length, seed):
    """Tokens that start like those of no other seed below 90."""
    rng = random.Random(seed)
    return [2 + seed, *(rng.randrange(2, 100) for _ in range(length - 1))]


def generate(model, rows, side="left", **options):
    """CopT on lists of tokens. Each row has a draft, which is scored and rejected, and then thinks."""
    tokenizer = load("qwen3")[1]
    inputs = tokenizer.pad({"input_ids": rows}, padding_side=side, return_tensors="pt")
    settings = {"tau_a": -torch.inf, "max_new_tokens": 18, "ensure_answer": False, "logits_processor": [end_drafts]}
    settings |= {"custom_generate": "copt", "tokenizer": tokenizer, "thinking_format": "qwen3"}
    return model.generate(**inputs, return_dict_in_generate=True, output_logits=True, **settings | options)


def unshared(model, rows, **options):
    """The same, from one pass over the whole batch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hf_copt.engine.prefill.prompt.prefill_once", lambda *_: None)
        return generate(model, rows, **options)


def assert_equal(out, expected, tolerance=3e-4):
    assert torch.equal(out.sequences, expected.sequences)
    assert_same(out.traces, expected.traces, tolerance)
    torch.testing.assert_close(out.logits, expected.logits, atol=tolerance, rtol=tolerance)


@contextmanager
def passes(model):
    """Gives a list, which gets the `(rows, tokens)` of each pass but that in which a `PromptCache` checks the model."""
    shapes = []

    def note(module, args, output):
        if args[0].tolist() != [list(model_state.PROBE_TOKENS)]:
            shapes.append(tuple(args[0].shape))

    note.__module__ = "hf_copt"  # a caller's hook would turn a `PromptCache` off
    with model.get_input_embeddings().register_forward_hook(note):
        yield shapes


@contextmanager
def prompt_passes(model):
    """Gives a list, which gets the `(rows, tokens)` of each pass that is made to reach the prompts' end."""
    shapes = []

    def observed(prefill, *args):
        with passes(model) as seen:
            result = prefill(*args)
        shapes.extend(seen)
        return result

    with pytest.MonkeyPatch.context() as patch:
        for name in ("prefill", "prefill_windows"):
            patch.setattr(running, name, partial(observed, getattr(running, name)))
        yield shapes


def tokens_in(shapes):
    return sum(rows * width for rows, width in shapes)
