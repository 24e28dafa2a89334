"""What every row of a call obeys, and the arithmetic of its budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from hf_copt.core.config import CoptConfig
from hf_copt.core.events import Event
from hf_copt.core.formats.markers import Markers
from hf_copt.core.formats.turns import EARLY_EXIT_TEXT
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.gates import Gate, Need, find_gate

Role = Literal["reply", "draft", "thought", "ordinary"]

MIN_ANSWER_TOKENS = 16
ANSWER_SHARE = 5  # an answer of unknown length has a fifth of the budget reserved
# A thought is worth starting if it has room for so many drafts' length, or for so many tokens.
THOUGHT_IN_DRAFTS, THOUGHT_IN_TOKENS = 2, 64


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

    @property
    def judges_at_cap(self) -> bool:
        """Whether the gate judges a draft that reaches its cap. The paper rejects it unread, and so does its gate."""
        return self.config.ensure_answer and self.gates[0].name != "kappa" and self.config.tau_a != -math.inf

    @property
    def paragraph_end(self) -> str:
        return (self.config.early_exit_text or {}).get("after", EARLY_EXIT_TEXT["after"])

    def answer_reserve(self, draft_length: int, budget: int) -> int:
        """The room that thinking leaves: enough for the draft and an end token. Pass `budget` for an unknown length."""
        if self.config.task_type == "math":
            return 1  # the end token
        expected = draft_length + 1 if draft_length < budget else budget // ANSWER_SHARE
        return self.config.min_answer_tokens or max(MIN_ANSWER_TOKENS, expected)

    def can_think(self, markers: Markers, draft_length: int, budget: int) -> bool:
        """Whether a thought and an answer fit into `budget`, after a draft of this length."""
        return budget >= self.budget_to_think(markers, draft_length)

    def budget_to_think(self, markers: Markers, draft_length: int) -> int:
        """The least `max_new_tokens` with which a draft of this length could be rejected."""
        reserve = self.answer_reserve(draft_length, draft_length + 1)
        thought = min(THOUGHT_IN_DRAFTS * draft_length, THOUGHT_IN_TOKENS)
        return max(min(draft_length, reserve) + thought, len(markers.thinking_lead + markers.closing) + reserve + 1)
