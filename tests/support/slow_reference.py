"""CopT's scores from forward passes with no cache and explicit masks. It shares no code with the package."""

import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import hf_copt

RECURRENT = re.compile("GatedDeltaNet|Mamba.*(Mixer|Layer)$|ShortConv")


class ChunkEnds:
    """An `on_event` callback that notes the index in each raw stream at which each chunk ended."""

    def __init__(self):
        self.counts, self.ends = {}, {}

    def __call__(self, event):
        if isinstance(event, hf_copt.TokenEvent):
            self.counts[event.row] = self.counts.get(event.row, 0) + 1
        elif isinstance(event, hf_copt.ChunkEvent):
            self.ends.setdefault(event.row, []).append(self.counts[event.row] - 1)


@contextmanager
def recurrence_skipping(model, prompt, ending):
    """Recurrent layers go back to the prompt's state before and after the ending token."""

    def skipping(forward):
        def run(hidden_states, *args, **kwargs):
            head, tail = hidden_states[:, :prompt], hidden_states[:, ending:]
            parts = [forward(hidden_states[:, :ending])]
            parts += [forward(torch.cat([head, part], 1))[:, prompt:] for part in (tail[:, :1], tail[:, 1:])]
            return torch.cat(parts, 1)

        return run

    mixers = [m for m in model.modules() if RECURRENT.search(type(m).__name__) and "Decoder" not in type(m).__name__]
    patches = [mock.patch.object(mixer, "forward", skipping(mixer.forward)) for mixer in mixers]
    for patch in patches:
        patch.start()
    yield
    for patch in patches:
        patch.stop()


def logprobs(model, ids, embeddings, allowed, prompt, ending):
    config = model.config.get_text_config()
    length = embeddings.shape[1]
    distance = torch.arange(length)[:, None] - torch.arange(length)
    full = allowed[:length, :length] & (distance >= 0)
    window = getattr(config, "sliding_window", None)
    masks = {"full_attention": full, "sliding_attention": full & (distance < (window or length))}
    masks = {kind: torch.where(mask, 0.0, -torch.inf)[None, None] for kind, mask in masks.items()}
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"])
    mask = masks[min(kinds)] if len(kinds) == 1 else dict.fromkeys(kinds | {"linear_attention"}) | masks
    extra = {}
    if getattr(config, "hidden_size_per_layer_input", 0):
        extra["per_layer_inputs"] = model.get_decoder().get_per_layer_inputs(ids[:, :length], None)
    positions = torch.arange(length)[None]
    with torch.no_grad(), recurrence_skipping(model, prompt, ending):
        output = model(inputs_embeds=embeddings, attention_mask=mask, position_ids=positions, use_cache=False, **extra)
    return output.logits[0].float().log_softmax(-1)


@torch.no_grad()
def check_scores(model, prompt_ids, trace, chunk_ends, skip_length, opened):
    """Assert that `trace` holds the scores that the slow way gives. Returns how many were compared."""
    prompt, ids = len(prompt_ids), torch.tensor([prompt_ids + trace.raw_ids])
    length, ending = ids.shape[1], prompt + trace.draft_steps - 1
    allowed = torch.ones(length, length, dtype=torch.bool)
    if not trace.accepted:
        allowed[ending:, prompt : ending + 1] = False
    for end, visible in zip(chunk_ends, trace.visible, strict=True):
        allowed[prompt + end :, prompt:ending] = visible
    table = model.get_input_embeddings()(torch.arange(model.config.get_text_config().vocab_size))
    hard_embeddings = table[ids]
    # `source[i]` is the distribution that token i was taken from.
    source = logprobs(model, ids, hard_embeddings, allowed, prompt, ending).roll(1, 0)
    if opened and not trace.accepted:
        source[ending + 1] = source[prompt]

    def kappa(first, last):
        embeddings = hard_embeddings[:, :last].clone()
        embeddings[0, first:] = source[first:last].exp() @ table
        soft = logprobs(model, ids, embeddings, allowed, prompt, ending)[first:]
        targets = ids[0, first + 1 : last + 1, None]
        return float((source[first + 1 : last + 1].gather(1, targets) - soft.gather(1, targets)).mean())

    expected = []
    if trace.kappa_a is not None:
        expected.append((trace.kappa_a, kappa(prompt + skip_length, ending - 1)))
    size = max(1, (trace.draft_tokens + (0 if trace.verdict == "cap" else skip_length)) // 4)
    for end, score in zip(chunk_ends, trace.kappa_r, strict=True):
        if score is not None:
            expected.append((score, kappa(prompt + end - size, prompt + end)))
    assert_close(*zip(*expected, strict=True))
    return len(expected)


def assert_same(traces, others, tolerance=3e-4):
    """The same tokens and verdicts, and scores that differ only by rounding."""
    for trace, other in zip(traces, others, strict=True):
        exact = ("raw_ids", "answer", "verdict", "visible", "finish_reason")
        assert [getattr(trace, field) for field in exact] == [getattr(other, field) for field in exact]
        assert_close([trace.kappa_a, *trace.kappa_r], [other.kappa_a, *other.kappa_r], tolerance)


def assert_close(scores, expected, tolerance=3e-4):
    assert [score is None for score in scores] == [score is None for score in expected]
    assert [score or 0 for score in scores] == pytest.approx(
        [score or 0 for score in expected], rel=5e-3, abs=tolerance
    )
