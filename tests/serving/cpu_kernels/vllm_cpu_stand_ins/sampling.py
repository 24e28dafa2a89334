"""The sampler's kernels. Each row of `logits` belongs to the request in that row of `slots`."""

import torch

__all__ = ["apply_logit_bias_cpu", "gumbel_sample_cpu"]


def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    """As in vLLM, the noise depends on a request's seed and position alone."""
    chosen = logits.argmax(-1)
    for row in temperatures[slots].nonzero()[:, 0].tolist():
        generator = torch.Generator().manual_seed(hash((int(seeds[slots[row]]), int(positions[row]))))
        noise = torch.empty(logits.shape[1]).exponential_(generator=generator).log_()
        chosen[row] = (logits[row] / (temperatures[slots[row]] if apply_temperature else 1) - noise).argmax()
    return chosen


def apply_logit_bias_cpu(
    logits, slots, positions, allowed_count, allowed, bias_count, biased, bias, min_lens, stop_count, restore, stops, _
):
    for scores, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        if len(ids := allowed[slot, : allowed_count[slot]].long()):
            kept = scores[ids]
            scores.fill_(-torch.inf)[ids] = kept
        scores[biased[slot, : bias_count[slot]].long()] += bias[slot, : bias_count[slot]]
        if position + 1 < min_lens[slot]:
            ids = stops[slot, : stop_count[slot]].long()
            kept, scores[ids] = scores[ids], -torch.inf
            if restore[slot] and not scores.isfinite().any():
                scores[ids] = kept
