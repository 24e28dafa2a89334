"""The model runner's bookkeeping. `slots` maps a batch's requests to their rows in the runner's tables."""

import torch

__all__ = [
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "gather_block_table_cpu",
    "get_prompt_logprobs_token_ids_cpu",
    "post_update_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
]


def _tokens(slots, starts, computed=None):
    """For each token of the batch: its request's slot, and its position if `computed` is given."""
    starts = starts[: len(slots) + 1].long()
    requests = torch.repeat_interleave(starts.diff())
    own = slots[requests]
    return own, None if computed is None else computed[own] + torch.arange(len(own)) - starts[requests]


def gather_block_table_cpu(table, out, slots, num_blocks, num_rows):
    out[: len(slots)] = table[slots] * (torch.arange(table.shape[1]) < num_blocks[slots, None])


def compute_slot_mapping_cpu(table, out, slots, starts, positions, size, enabled, pad):
    out.fill_(pad)
    if enabled:
        own, _ = _tokens(slots, starts)
        positions = positions[: len(own)]
        out[: len(own)] = table[own, positions // size].long() * size + positions % size


def prepare_prefill_inputs_cpu(input_ids, next_tokens, slots, starts, all_ids, prefill_len, computed):
    own, positions = _tokens(slots, starts, computed)
    input_ids[: len(own)] = all_ids[own, positions]  # `next_tokens` is for speculative decoding


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, seq_lens):
    own, values = _tokens(slots, starts, computed)
    positions[: len(own)] = values
    seq_lens.zero_()[: len(slots)] = computed[slots] + starts[: len(slots) + 1].diff()


def combine_sampled_and_draft_tokens_cpu(input_ids, slots, last_sampled, starts, seq_lens, prefill_len, *_):
    last = starts[1 : len(slots) + 1].long() - 1
    decoding = seq_lens[: len(slots)] > prefill_len[slots]
    input_ids[last[decoding]] = last_sampled[slots[decoding], 0].to(input_ids.dtype)
    return last


def post_update_cpu(slots, computed, last_sampled, counts, sampled, num_sampled, rejected, starts, all_ids, total):
    computed[slots] += (starts[: len(slots) + 1].diff() - rejected).to(computed.dtype)
    own, tokens = slots[num_sampled > 0], sampled[num_sampled > 0, 0]
    last_sampled[own, 0] = tokens.to(last_sampled.dtype)
    all_ids[own, total[own].long()] = tokens.to(all_ids.dtype)
    total[own] += 1
    if counts is not None:
        counts[own, tokens] += 1


def get_prompt_logprobs_token_ids_cpu(num_tokens, starts, slots, computed, all_ids):
    own, positions = _tokens(slots, starts, computed)
    return all_ids[own, (positions + 1).clamp(max=all_ids.shape[1] - 1)].long()
