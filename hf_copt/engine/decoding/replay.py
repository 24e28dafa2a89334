"""The soft replay: `kappa = mean(hard - soft)` for every draft and chunk that is due (arXiv 2605.20075)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_copt.core.rows.state import Replay
from hf_copt.engine.cache.store import Rows
from hf_copt.engine.decoding.batch import Batch

# Replays this short cost about the same as each other, so they share a pass however their lengths compare.
SHORT_REPLAY = 16


@dataclass(frozen=True)
class _Due:
    slot: int
    back: int  # how many of the last columns the replay covers
    replay: Replay


def score_due(batch: Batch) -> None:
    """Score every row that is due, and pass the result to it. The main cache ends as it began."""
    due = [_Due(slot, batch.steps - row.due.start, row.due) for slot, row in enumerate(batch.rows) if row.due]
    if not due:
        return
    # The logits bound a pass. More rows, or a longer draft, take several.
    tokens = max(1, batch.runner.scratch_bytes // (4 * batch.logits.shape[1]))
    groups = _group([item for item in due if item.replay.count], tokens, mixed=not batch.cache.recurrent)
    groups += [[item] for item in due if not item.replay.count]
    results = torch.cat([_score(batch, group, tokens) for group in groups]).tolist()
    for item, (kappa, logprob) in zip((item for group in groups for item in group), results, strict=True):
        batch.rows[item.slot].resolve(kappa, logprob)


def _group(due: list[_Due], tokens: int, mixed: bool) -> list[list[_Due]]:
    """Pack replays into passes of about `tokens`. A running state cannot idle, so it needs equal lengths."""
    groups: list[list[_Due]] = []
    for item in sorted(due, key=lambda item: -item.back):
        longest = groups[-1][0].back if groups else 0
        similar = item.back == longest or (mixed and (2 * item.back >= longest or longest <= SHORT_REPLAY))
        if groups and similar and (len(groups[-1]) + 1) * longest <= tokens:
            groups[-1].append(item)
        else:
            groups.append([item])
    return [sorted(group, key=lambda item: item.slot) for group in groups]


def _score(batch: Batch, group: list[_Due], tokens_per_pass: int) -> Tensor:
    """`(rows, 2)`: each row's kappa, and the mean hard log-probability of the tokens that it replays or scores.

    Replays end at the last column, so a shorter one starts later. Until then its row keeps the cached keys and
    values, and the model's own masks and windows apply to all rows alike.
    """
    if batch.tape is None:
        raise RuntimeError("A replay is due, but nothing was recorded for it.")
    device, runner = batch.mask.device, batch.runner
    slots = [item.slot for item in group]
    adjacent = slots[-1] - slots[0] == len(slots) - 1
    rows: Rows = slice(slots[0], slots[-1] + 1) if adjacent else torch.tensor(slots, device=device)
    back = max(item.back for item in group)
    columns = torch.arange(back, device=device)
    spans = torch.tensor([(back - item.back, back - item.back + item.replay.count) for item in group], device=device)
    own = columns >= spans[:, :1]
    scored = own & (columns < spans[:, 1:])

    tokens = torch.tensor([batch.rows[slot].raw[-back - 1 :] for slot in slots], device=device)
    embeddings, hard = batch.tape.read(batch.steps - back, rows)
    logprob = torch.where(own, hard[:, :-1], 0.0).sum(1) / own.sum(1)
    if not group[0].replay.count:
        return torch.stack([torch.full_like(logprob, torch.nan), logprob], 1)
    positions = batch.positions[..., rows, :] - back + columns
    mask, indices = batch.mask[rows], [batch.rows[slot].index for slot in slots]
    ragged = any(item.back != back for item in group)
    view = batch.cache.derive(lambda layer: layer.replay(rows, back, own if ragged else None))

    soft = []
    width = 1 if runner.stepwise else max(1, tokens_per_pass // len(slots))
    for first in range(0, back, width):
        part = slice(first, min(first + width, back))
        inputs = runner.soft_inputs(embeddings[:, part], tokens[:, part])
        seen = mask[:, : mask.shape[1] - back + part.stop]
        logits = runner.forward(indices, view, seen, positions[..., part], **inputs).to(device)
        for layer in view.layers:
            if hasattr(layer, "restore"):
                layer.restore()
        soft.append(_logprobs(logits, tokens[:, 1:][:, part]))
        del logits

    kappa = torch.where(scored, hard[:, 1:] - torch.cat(soft, 1), 0.0).sum(1) / scored.sum(1)
    return torch.stack([kappa, logprob], 1)


def _logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    """The float32 log-probabilities of `(rows, n)` targets. It overwrites `logits`, to save a second such tensor."""
    logits = logits.float()
    logits -= logits.amax(-1, keepdim=True)
    chosen = logits.gather(-1, targets[..., None])[..., 0]
    return chosen - logits.clamp_(min=-80).exp_().sum(-1).log()
