"""What every row of a call obeys, and the arithmetic of its budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from hf_copt.core.config import CoptConfig
from hf_copt.core.events import Event
from hf_copt.core.formats.markers import Markers
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.gates import Gate, Need, find_gate

Role = Literal["reply", "draft", "thought", "ordinary"]

MIN_ANSWER_TOKENS = 16
ANSWER_SHARE = 5  # by default the answer's reserve is at most a fifth of the budget
THINKING_FACTOR = 3  # with less than three drafts' worth of budget, thinking would be cut before it helped


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The settings that rows share.

    Attributes:
        end_ids: The end tokens. The first is used where one has to be written.
        constrained: Whether a constraint applies to the draft and the answer.
        loops: Whether the tokens of the current phase have just been found to repeat.
        model_type, vocab_size: From the model's configuration.
        streaming: Whether a draft that nothing can reject is returned token by token, not at its verdict.
        min_tokens: A stop string is passed over until the row would return more than so many tokens.
        role: What a row is to write. `reply`: all of it. `draft`: no more than the verdict, with no answer if that is
            a rejection. `thought`: the rest of a thought that the prompt is known to end in, which its text need not
            show. `ordinary`: what the model would write without CopT.
    """

    config: CoptConfig
    vocabulary: Vocabulary
    max_new_tokens: int
    end_ids: Sequence[int]
    stop_strings: Sequence[str] = ()
    constrained: bool = False
    loops: Callable[[Sequence[int]], bool] | None = None
    on_event: Callable[[Event], object] | None = None
    model_type: str = ""
    vocab_size: int = 1 << 32
    streaming: bool = False
    min_tokens: int = 0
    role: Role = "reply"

    @cached_property
    def gates(self) -> list[Gate]:
        """The gate that decides, then those that are only recorded."""
        return [find_gate(gate) for gate in (self.config.gate, *(self.config.record_gates or ()))]

    @cached_property
    def needs(self) -> frozenset[Need]:
        """What must be measured on a draft."""
        return frozenset().union(*(gate.needs for gate in self.gates))

    @property
    def replays(self) -> bool:
        """Whether drafts or chunks are replayed on soft embeddings."""
        return "soft" in self.needs or (self.config.show_draft == "adaptive" and self.role != "draft")

    def answer_reserve(self, draft_length: int, budget: int) -> int:
        if self.config.task_type == "math":
            return 1  # the end token
        return self.config.min_answer_tokens or max(MIN_ANSWER_TOKENS, min(draft_length, budget // ANSWER_SHARE))

    def can_think(self, markers: Markers, draft_length: int, budget: int) -> bool:
        fixed = len(markers.thinking_lead) + len(markers.closing) + self.answer_reserve(draft_length, budget)
        return budget >= THINKING_FACTOR * draft_length and budget > fixed

    def budget_to_think(self, markers: Markers, draft_length: int) -> int:
        """The least `max_new_tokens` with which a draft of this length could be rejected."""
        markers_length = len(markers.thinking_lead) + len(markers.closing)
        budget = max(THINKING_FACTOR * draft_length, markers_length + self.answer_reserve(0, 0))
        while not self.can_think(markers, draft_length, budget):
            budget += 1
        return budget
