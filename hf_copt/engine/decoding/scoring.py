"""Measure all that rows ask for: their tokens' scores, soft replays and side passes."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from hf_copt.core.formats.side_passes import SidePass
from hf_copt.core.gates import SpanScores
from hf_copt.core.rows.state import ScoreRequest
from hf_copt.engine.cache.store import as_index
from hf_copt.engine.compat import to_device
from hf_copt.engine.decoding.batch import Batch
from hf_copt.engine.decoding.soft_inputs import StepRecords
from hf_copt.engine.model.longrope import steady_limit, with_reach

# Replays this short cost about the same as each other, so they share a pass however their lengths compare.
SHORT_REPLAY = 16


@dataclass(frozen=True)
class _Due:
    slot: int
    back: int  # how many of the last columns a replay covers
    request: ScoreRequest


def score_due(batch: Batch) -> None:
    """Score every row that is due, and pass the result to it. The main cache ends as it began."""
    due = [_Due(slot, len(row.raw) - 1 - row.due.start, row.due) for slot, row in enumerate(batch.rows) if row.due]
    if not due:
        return
    with batch.runner.inference_mode():
        measured = _measure_spans(batch, [item for item in due if item.request.length])
        sides = _side_passes(batch, due)
        numbers = iter(torch.cat([*measured.values(), *sides.values()]).tolist())
    scores: dict[int, dict[str, Any]] = {item.slot: {"hard": [], "sides": {}} for item in due}
    for (slot, name), part in measured.items():
        scores[slot][name] = list(islice(numbers, len(part)))
    for (slot, name), part in sides.items():
        scores[slot]["sides"][name] = list(islice(numbers, len(part)))
    for slot, fields in scores.items():
        if batch.rows[slot].due:  # a hedge is dropped as soon as its draft stands
            batch.rows[slot].resolve(SpanScores(**fields))


def _measure_spans(batch: Batch, due: list[_Due]) -> dict[tuple[int, str], Tensor]:
    """One-dimensional tensors by slot and field of `SpanScores`, so that all reach the host in one transfer."""
    if not due:
        return {}
    if (records := batch.records) is None:
        raise RuntimeError("A score is due, but nothing was recorded for it.")
    measured: dict[tuple[int, str], Tensor] = {}
    for item in due:
        values = records.measures(item.slot, item.back + 1, item.request.length)
        if (soft := values.pop("soft", None)) is not None and item.request.replayed:
            values["soft"] = soft[1 : 1 + item.request.replayed]
        measured |= {(item.slot, name): part for name, part in values.items()}
    tokens = batch.tokens_a_pass  # more rows, or a longer draft, take several
    replays = [item for item in due if item.request.replayed and (item.slot, "soft") not in measured]
    for group in _group(replays, tokens, mixed=not batch.cache.recurrent):
        for item, soft in zip(group, _replay(batch, records, group, tokens), strict=True):
            measured[item.slot, "soft"] = soft[-item.back :][: item.request.replayed]
    return measured


def _side_passes(batch: Batch, due: list[_Due]) -> dict[tuple[int, str], Tensor]:
    """Likewise, by slot and name. Those of one kind and shape share a pass."""
    groups: dict[tuple[str, int, int], dict[int, SidePass]] = {}
    for item in due:
        for name, side in item.request.side_passes.items():
            groups.setdefault((name, len(side.tokens), side.scored), {})[item.slot] = side
    measured = {}
    for (name, length, scored), sides in groups.items():
        for (slot, side), logprobs in zip(sides.items(), _ask(batch, sides, scored + 1), strict=True):
            places = to_device([*range(scored), *[scored] * len(side.named)], logprobs.device)
            tokens = to_device([*side.tokens[length - scored :], *side.named], logprobs.device)
            measured[slot, name] = logprobs[places, tokens]
    return measured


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


def _replay(batch: Batch, records: StepRecords, group: list[_Due], tokens_per_pass: int) -> Tensor:
    """`(rows, columns)`: the log-probability of the token after each of the last columns, fed as soft embeddings.

    Replays end at the last column, so a shorter one starts later. Until then its row keeps the cached keys and
    values, and the model's own masks and windows apply to all rows alike.
    """
    device, runner = batch.mask.device, batch.runner
    slots = [item.slot for item in group]
    rows, back = as_index(slots, device), max(item.back for item in group)
    columns = torch.arange(back, device=device)
    active = None
    if any(item.back != back for item in group):
        active = columns >= to_device([[back - item.back] for item in group], device)
    # A row that joined late may have fewer tokens than the longest replay.
    tails = (batch.rows[slot].raw[-back - 1 :] for slot in slots)
    tokens = to_device([[0] * (back + 1 - len(tail)) + tail for tail in tails], device)
    embeddings = records.embeddings(back + 1, rows)
    positions = (batch.positions[..., rows, :] - back + columns).clamp_min(0)
    mask, indices = batch.mask[rows], [batch.rows[slot].index for slot in slots]
    view = batch.cache.derive(lambda layer: layer.replay_view(rows, back, active))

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
    return torch.cat(soft, 1)


def _logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    """The float32 log-probabilities of `targets`. It overwrites `logits`, to save a second such tensor."""
    logits = logits.float()
    logits -= logits.amax(-1, keepdim=True)
    chosen = logits.gather(-1, targets[..., None])[..., 0]
    return chosen - logits.clamp_(min=-80).exp_().sum(-1).log()


def _ask(batch: Batch, sides: dict[int, SidePass], last: int) -> Tensor:
    """`(rows, last, vocabulary)`: the log-probabilities after each of the `last` tokens of the slots' side passes."""
    device, runner, slots = batch.mask.device, batch.runner, list(sides)
    rows, indices = as_index(slots, device), [batch.rows[slot].index for slot in slots]
    tokens = to_device([side.tokens for side in sides.values()], device)
    length = tokens.shape[1]
    reach = None if steady_limit(runner.model) is None else int(batch.positions.max()) - 1
    positions = batch.positions[..., rows, :] + torch.arange(length, device=device)
    mask = torch.cat([batch.mask[rows], batch.mask.new_ones(len(slots), length)], 1)
    view = batch.cache.derive(lambda layer: layer.lookahead_view(rows))
    width = 1 if runner.stepwise else length
    logits: list[Tensor] = []
    for stop in range(width, length + 1, width):
        part, seen = slice(stop - width, stop), mask[:, : batch.mask.shape[1] + stop]
        inputs = {"input_ids": tokens[:, part], **runner.last_logits(min(width, last))}
        places = positions[..., part] if reach is None else with_reach(positions[..., part], reach)
        logits = [*logits[-last:], runner.forward(indices, view, seen, places, **inputs)[:, -last:]]
    return torch.cat(logits, 1)[:, -last:].to(device, torch.float32).log_softmax(-1)
