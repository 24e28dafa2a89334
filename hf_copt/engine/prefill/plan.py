"""Which passes read a batch's distinct prompts at the least cost. No tensor is involved.

A prefix that several prompts share is read first, as one row. Then the prompts are aligned at their ends, as they will
be for decoding, and each joins the passes where its own tokens start. It may join earlier, as padding or by reading
some tokens again, unless it has a recurrent state to go on from.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from hf_copt.engine.prefill.prefix_tree import Tokens, common_length

# Giving a row its keys and values costs about this share of a pass.
RESUMED_ROW_SHARE = 1 / 16


@dataclass(frozen=True)
class Prompt:
    """The first `held` of `tokens` have been read. After each of `stops` tokens, the recurrent state is wanted."""

    variant: Hashable
    tokens: Tokens
    held: int = 0
    stops: Sequence[int] = ()


@dataclass(frozen=True)
class Pass:
    """One forward pass of `width` columns. Prompts go by their index.

    Attributes:
        ends: For each prompt in it, how many of its tokens have been read afterwards.
        heirs: The other prompts for which its one row stands.
        snapshots: The prompts that reach one of their stops.
    """

    width: int
    ends: dict[int, int]
    heirs: Sequence[int] = ()
    snapshots: Sequence[int] = ()


@dataclass(frozen=True)
class Limits:
    """What the model and the device allow.

    Attributes:
        pass_tokens: How many tokens could be read in the time that one more pass takes.
        piece, last_piece: The widest pass, before and within the stretch that ends the prompts.
        stepwise: Whether a recurrent state can be continued only one token at a time.
    """

    pass_tokens: int
    piece: int
    last_piece: int
    recurrent: bool
    stepwise: bool


def plan_passes(prompts: Sequence[Prompt], limits: Limits) -> list[Pass]:
    """The last pass has every prompt, in order, and ends them all."""
    plans = [_Planner(prompts, limits).plan(share) for share in (True, False)]
    if limits.recurrent and any(prompt.held for prompt in prompts):
        # Each state to go on from may take a pass of its own, which a short prefix does not repay.
        plans.append(_Planner([replace(prompt, held=0) for prompt in prompts], limits).plan(share=False))
    return min(plans, key=lambda passes: cost(passes, limits))


def cost(passes: Iterable[Pass], limits: Limits) -> float:
    """In tokens."""
    total = 0.0
    for step in passes:
        resumed = sum(end > step.width for end in step.ends.values())
        total += step.width * len(step.ends) + limits.pass_tokens * (1 + resumed * RESUMED_ROW_SHARE)
    return total


class _Planner:
    def __init__(self, prompts: Sequence[Prompt], limits: Limits) -> None:
        self._prompts, self._limits = prompts, limits
        self._read = [prompt.held for prompt in prompts]
        self._passes: list[Pass] = []
        self._stopped: set[Hashable] = set()

    def plan(self, share: bool) -> list[Pass]:
        groups = _groups(range(len(self._prompts)), [prompt.variant for prompt in self._prompts]) if share else []
        while groups:
            group = groups.pop()
            texts = [self._prompts[index].tokens for index in group]
            common = common_length(min(texts), max(texts))
            # The last token is always left to run, for its logits.
            self._share(group, min(common, min(map(len, texts)) - 1))
            groups += _groups(group, [text[common : common + 1] for text in texts])
        self._finish()
        return self._passes

    def _share(self, group: list[int], length: int) -> None:
        behind = sorted((index for index in group if self._read[index] < length), key=lambda index: -self._read[index])
        if sum(length - self._read[index] for index in behind[1:]) < max(1, self._limits.pass_tokens):
            return
        leader, *heirs = behind
        wanted = {stop for index in behind for stop in self._prompts[index].stops if stop <= length}
        stops = self._new_stops(leader, wanted)
        for stop in sorted({*stops, length}):
            self._advance({leader: stop}, self._limits.piece, [leader] if stop in stops else [])
        self._passes[-1] = replace(self._passes[-1], heirs=heirs)
        for index in heirs:
            self._read[index] = length

    def _finish(self) -> None:
        """Edges count tokens from the prompts' ends."""
        limits, lengths = self._limits, [len(prompt.tokens) for prompt in self._prompts]
        rests = [length - read for length, read in zip(lengths, self._read, strict=True)]
        snapshots = defaultdict(list)
        for index, prompt in enumerate(self._prompts):
            for stop in self._new_stops(index, prompt.stops):
                snapshots[lengths[index] - stop].append(index)
        needed = {
            *snapshots,
            *(rest for rest, read in zip(rests, self._read, strict=True) if read and limits.recurrent),
        }
        edges = [max(rests)]
        for edge in sorted({*rests, *needed} - {edges[0]}, reverse=True):
            # Without this edge, the prompts that start after it would fill the columns before it too.
            if edge in needed or (edges[-1] - edge) * sum(rest <= edge for rest in rests) >= limits.pass_tokens:
                edges.append(edge)
        for edge in (*edges[1:], 0):
            ends = {index: length - edge for index, length in enumerate(lengths)}
            self._advance(ends, limits.piece if edge else limits.last_piece, snapshots[edge])

    def _new_stops(self, index: int, stops: Iterable[int]) -> list[int]:
        """Those that lie ahead, and at which no prompt with the same beginning stops."""
        prompt = self._prompts[index]
        keys = {stop: (prompt.variant, prompt.tokens[:stop]) for stop in stops if stop > self._read[index]}
        new = [stop for stop, key in keys.items() if key not in self._stopped]
        self._stopped.update(keys.values())
        return new

    def _advance(self, ends: dict[int, int], piece: int, snapshots: Sequence[int]) -> None:
        """Add the passes that bring each prompt up to its end."""
        ends = {index: end for index, end in ends.items() if end > self._read[index]}
        width = max(end - self._read[index] for index, end in ends.items())
        first = 1 if self._limits.stepwise and any(self._read[index] for index in ends) else piece
        lefts = [width, *range(width - first, 0, -1 if self._limits.stepwise else -piece), 0]
        for before, left in pairwise(lefts):
            reached = {index: end - left for index, end in ends.items() if end - left > self._read[index]}
            self._passes.append(Pass(before - left, reached, snapshots=() if left else snapshots))
            for index, end in reached.items():
                self._read[index] = end


def _groups(indices: Iterable[int], keys: Iterable[Hashable]) -> list[list[int]]:
    """The `indices` that have their key in common with others."""
    groups = defaultdict(list)
    for index, key in zip(indices, keys, strict=True):
        groups[key].append(index)
    return [group for group in groups.values() if len(group) > 1]
