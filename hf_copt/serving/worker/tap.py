"""Carry out the `Marks` of a batch's requests: move positions, feed soft embeddings, keep states, and measure.

An exception here would end the engine, so what is missing is counted and reported to the request that wanted it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hf_copt.engine.compat import to_device
from hf_copt.serving.steps import Marks, Measures, marks_of
from hf_copt.serving.worker.softening import Softener


@dataclass
class _Span:
    """A measurement under way. A replay may take several steps, and be preempted between them."""

    tokens: Tensor
    hard: Tensor
    entropy: Tensor
    embeddings: Tensor
    soft: dict[int, Tensor] = field(default_factory=dict)  # by index in the replay


@dataclass
class _Request:
    marks: Marks
    length: int  # of its prompt
    span: _Span | None = None

    @property
    def replayed(self) -> int:
        return self.length - self.marks.get("replay", self.length)

    def position(self, offset: int) -> int:
        start, size = self.marks.get("gap", (0, 0))
        return offset + size * (offset >= start)


@dataclass(frozen=True)
class _Part:
    """A request's tokens in this step: those at `offsets` in it are the batch's rows from `first_row` on."""

    request: _Request
    index: int
    first_row: int
    offsets: range

    def rows_from(self, offset: int) -> range:
        skipped = min(max(0, offset - self.offsets.start), len(self.offsets))
        return range(self.first_row + skipped, self.first_row + len(self.offsets))

    @property
    def replay(self) -> list[tuple[int, int]]:
        """For each soft token, its row of the batch and its index in the replay."""
        if (span := self.request.span) is None or not len(span.embeddings):
            return []
        start = self.request.marks["replay"]
        return [(row, self.offsets[row - self.first_row] - start) for row in self.rows_from(start)]


class Tap:
    """The extension's state in one worker. Each step calls `admit`, `prepare`, `read` and `report`, in that order."""

    def __init__(self, softener: Softener, device: torch.device) -> None:
        self._softener, self._device = softener, device
        self._states: dict[str, dict[int, Tensor]] = {}  # by job, then by the position that each predicts
        self._requests: dict[str, _Request] = {}
        self._parts: list[_Part] = []
        self._moved: tuple[Tensor, Tensor] | None = None

    def free(self, jobs: Iterable[str]) -> int:
        """Forget these jobs, and return how many jobs and requests are still held."""
        ended = set(jobs)
        self._states = {job: states for job, states in self._states.items() if job not in ended}
        self._requests = {name: own for name, own in self._requests.items() if own.marks["job"] not in ended}
        return len(self._states) + len(self._requests)

    def admit(self, scheduled: Any) -> None:
        """Follow a `SchedulerOutput`. A request that was preempted comes as a new one again."""
        for name in scheduled.finished_req_ids:
            self._requests.pop(name, None)
        for new in scheduled.scheduled_new_reqs:
            if (marks := marks_of(new.sampling_params)) and new.req_id not in self._requests:
                self._requests[new.req_id] = _Request(marks, new.prompt_len)
                states = self._states.setdefault(marks["job"], {})
                for position in [position for position in states if position < marks.get("forget", 0)]:
                    del states[position]

    def prepare(self, batch: Any, positions: Tensor) -> tuple[Tensor, Tensor] | None:
        """Move the `InputBatch`'s positions, in place. Returns rows of it and the embeddings to feed there, if any."""
        self._parts = []
        if not self._requests:
            return None
        starts, computed = batch.query_start_loc_np.tolist(), batch.num_computed_tokens_np.tolist()
        for index, name in enumerate(batch.req_ids):
            if request := self._requests.get(name):
                offsets = range(computed[index], computed[index] + starts[index + 1] - starts[index])
                self._parts.append(_Part(request, index, starts[index], offsets))
        self._move(positions)
        starting = [part.request for part in self._parts if "span" in part.request.marks and not part.request.span]
        for one_hot in (False, True):
            self._start_spans([own for own in starting if own.marks.get("one_hot", False) == one_hot], one_hot)
        rows, embeddings = [], []
        for part in self._parts:
            if (replay := part.replay) and part.request.span:
                rows += [row for row, _ in replay]
                embeddings.append(part.request.span.embeddings[replay[0][1] : replay[-1][1] + 1])
        return (to_device(rows, self._device), torch.cat(embeddings)) if rows else None

    def read(self, hidden: Tensor) -> None:
        """Take the step's `(rows, hidden)` final states, before the sampler runs."""
        if self._moved is not None:
            positions, shift = self._moved
            positions -= shift  # the sampler counts by them
            self._moved = None
        kept = [
            (self._states[part.request.marks["job"]], position, row)
            for part in self._parts
            if "keep" in part.request.marks
            for row, offset in enumerate(part.offsets, part.first_row)
            if (position := part.request.position(offset + 1)) >= part.request.marks["keep"]
        ]
        if kept:
            copies = hidden[to_device([row for _, _, row in kept], self._device)]
            for (states, position, _), state in zip(kept, copies.unbind(), strict=True):
                states[position] = state
        replayed = [(span, *pair) for part in self._parts if (span := part.request.span) for pair in part.replay]
        if replayed:
            rows = to_device([row for _, row, _ in replayed], self._device)
            targets = torch.stack([span.tokens[index + 1] for span, _, index in replayed])
            for (span, _, index), value in zip(replayed, self._softener.logprobs(hidden[rows], targets), strict=True):
                span.soft[index] = value

    def report(self, sampled: Any) -> None:
        """Write the `Measures` of finished spans over the log-probabilities in the `SamplerOutput`."""
        for part in self._parts:
            if "span" in part.request.marks and part.offsets.stop >= part.request.length:
                # The first column is the sampled token's.
                sampled.logprobs_tensors.logprobs[part.index, 1 : 1 + len(Measures._fields)] = self._means(part.request)
        self._parts = []

    def _means(self, request: _Request) -> Tensor:
        span, count = request.span, request.replayed
        if span is None or len(span.soft) < count:
            return to_device(Measures(0.0, 0.0, 0.0, missing=1.0), self._device)
        zero = span.hard.new_zeros(())
        kappa = span.hard[1 : count + 1].mean() - torch.stack(list(span.soft.values())).mean() if count else zero
        return torch.stack([kappa, span.hard.mean(), span.entropy.mean(), zero])

    def _move(self, positions: Tensor) -> None:
        if moving := [part for part in self._parts if "gap" in part.request.marks]:
            sizes = [0] * positions.shape[-1]
            for part in moving:
                start, size = part.request.marks["gap"]
                for row in part.rows_from(start):
                    sizes[row] = size
            shift = to_device(sizes, self._device)
            positions += shift
            self._moved = positions, shift

    def _start_spans(self, requests: list[_Request], one_hot: bool) -> None:
        """One product serves all the spans that start in a step."""
        ready, states, ids = [], [], []
        for request in requests:
            first, tokens = request.marks["span"], request.marks["tokens"]
            held, positions = self._states[request.marks["job"]], range(first, first + len(tokens))
            if all(position in held for position in positions):
                ready.append(request)
                states += [held[position] for position in positions]
                ids += tokens
        if not ready:
            return
        targets, sizes = to_device(ids, self._device), [len(request.marks["tokens"]) for request in ready]
        embed = any(request.replayed for request in ready)
        columns = (targets, *self._softener.soften(torch.stack(states), targets, embed, one_hot))
        for request, own, hard, entropy, soft in zip(ready, *(column.split(sizes) for column in columns), strict=True):
            request.span = _Span(own, hard, entropy, soft[: request.replayed])
