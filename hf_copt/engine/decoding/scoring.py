"""Measure every draft and chunk that is due: its tokens' scores, its soft replay and its self-check."""

from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from hf_copt.core.formats.turns import SelfCheck
from hf_copt.core.gates import SpanScores
from hf_copt.core.rows.state import ScoreRequest
from hf_copt.engine.cache.store import as_index
from hf_copt.engine.compat import to_device
from hf_copt.engine.decoding.batch import Batch
from hf_copt.engine.decoding.soft_inputs import Tape

# Replays this short cost about the same as each other, so they share a pass however their lengths compare.
SHORT_REPLAY = 16


@dataclass(frozen=True)
class _Due:
    slot: int
    back: int  # how many of the last columns a replay covers
    request: ScoreRequest


def score_due(batch: Batch) -> None:
    """Score every row that is due, and pass the result to it. The main cache ends as it began."""
    due = [_Due(slot, batch.steps - row.due.start, row.due) for slot, row in enumerate(batch.rows) if row.due]
    if not due:
        return
    if batch.tape is None:
        raise RuntimeError("A score is due, but nothing was recorded for it.")
    with batch.runner.inference_mode():
        measured = _measure(batch, batch.tape, due)
        numbers = iter(torch.cat(list(measured.values())).tolist())
    lists = {key: list(islice(numbers, len(part))) for key, part in measured.items()}
    for item in due:
        hard, soft, entropy, check = (lists.get((item.slot, name)) for name in ("hard", "soft", "entropy", "check"))
        batch.rows[item.slot].resolve(SpanScores(hard or [], soft, entropy, check[0] if check else None))


def _measure(batch: Batch, tape: Tape, due: list[_Due]) -> dict[tuple[int, str], Tensor]:
    """One-dimensional tensors by slot and name, so that all reach the host in one transfer."""
    measured: dict[tuple[int, str], Tensor] = {}
    checks: dict[SelfCheck, list[int]] = {}
    for item in due:
        values = tape.measures(item.slot, item.request.start, item.request.length)
        if (soft := values.pop("soft", None)) is not None and item.request.replayed:
            values["soft"] = soft[1 : 1 + item.request.replayed]
        if (logits := batch.carried.get(item.slot)) is not None:
            targets = to_device(batch.rows[item.slot].raw[-item.back :], logits.device)
            values["soft"] = _logprobs(logits, targets)[: item.request.replayed]
        measured |= {(item.slot, name): part for name, part in values.items()}
        if item.request.self_check:
            checks.setdefault(item.request.self_check, []).append(item.slot)
    tokens = batch.tokens_a_pass  # more rows, or a longer draft, take several
    replays = [item for item in due if item.request.replayed and (item.slot, "soft") not in measured]
    for group in _group(replays, tokens, mixed=not batch.cache.recurrent):
        for item, soft in zip(group, _replay(batch, tape, group, tokens), strict=True):
            measured[item.slot, "soft"] = soft[-item.back :][: item.request.replayed]
    for check, slots in checks.items():
        for slot, log_odds in zip(slots, _self_check(batch, check, slots), strict=True):
            measured[slot, "check"] = log_odds[None]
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


def _replay(batch: Batch, tape: Tape, group: list[_Due], tokens_per_pass: int) -> Tensor:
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
    tokens = to_device([batch.rows[slot].raw[-back - 1 :] for slot in slots], device)
    embeddings = tape.embeddings(batch.steps - back, rows)
    positions = batch.positions[..., rows, :] - back + columns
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


def _self_check(batch: Batch, check: SelfCheck, slots: list[int]) -> Tensor:
    """`(rows,)`: `log P(No) - log P(Yes)` after the question."""
    device, runner, length = batch.mask.device, batch.runner, len(check.question)
    rows, indices = as_index(slots, device), [batch.rows[slot].index for slot in slots]
    tokens = to_device([check.question] * len(slots), device)
    positions = batch.positions[..., rows, :] + torch.arange(length, device=device)
    mask = torch.cat([batch.mask[rows], batch.mask.new_ones(len(slots), length)], 1)
    view = batch.cache.derive(lambda layer: layer.lookahead_view(rows))
    width = 1 if runner.stepwise else length
    for stop in range(width, length + 1, width):
        part, seen = slice(stop - width, stop), mask[:, : batch.mask.shape[1] + stop]
        inputs = {"input_ids": tokens[:, part], **runner.last_logits(1)}
        logits = runner.forward(indices, view, seen, positions[..., part], **inputs)[:, -1].to(device, torch.float32)
    no, yes = (logits[:, to_device(answer, device)].logsumexp(1) for answer in (check.no, check.yes))
    return no - yes
