"""Prefill once, for all the rows that join a batch in turn, what their prompts start with."""

from collections import deque
from collections.abc import Hashable, Sequence

from hf_copt.engine.call.request import Request
from hf_copt.engine.prefill.pieces import cut
from hf_copt.engine.prefill.prefiller import DistinctPrompt, Prefiller
from hf_copt.engine.prefill.prefix_tree import Tokens, common_length
from hf_copt.engine.prefill.prompt_cache import CacheHandle

# A start counts as common once so many prompts in a row have it, which lets a stream change its system message.
RECENT_PROMPTS = 8
MIN_GAINED_TOKENS = 16  # fewer are a coincidence of wording, and not worth a pass


class CommonStart:
    """Holds one prefix for each variant, so its memory does not grow with the number of prompts.

    Args:
        known: The call's first prompts.
    """

    def __init__(self, known: Sequence[Sequence[int]]) -> None:
        self._recent: deque[Tokens] = deque(map(tuple, known[:RECENT_PROMPTS]), maxlen=RECENT_PROMPTS)
        self._held: dict[Hashable, DistinctPrompt] = {}
        self._handles: list[CacheHandle | None] = []

    def visit(self, request: Request) -> CacheHandle | None:
        """The call's handle on its `PromptCache`. Getting one checks the model, which takes a few steps' time."""
        self._handles = self._handles or [request.prompt_cache._visit(request.model)]
        if handle := self._handles[0]:
            handle._used.clear()  # what earlier rows used may now make room
        return handle

    def resume(self, prefiller: Prefiller, prompts: Sequence[DistinctPrompt]) -> None:
        """Start `prompts`, which are of one variant, from what they share with the prompts before them."""
        first, texts = prompts[0], {*self._recent, *(prompt.tokens for prompt in prompts)}
        self._recent += (prompt.tokens for prompt in prompts)
        # The last token is always left to run, for its logits.
        length = min(common_length(min(texts), max(texts)), min(map(len, texts)) - 1)
        leader = DistinctPrompt(first.row, first.variant, first.tokens[: length + 1])
        self._start(leader, prefiller.recurrent)
        if len(texts) > 1 and length - leader.num_cached_tokens >= MIN_GAINED_TOKENS:
            prefiller.advance({leader: length})
            self._held[first.variant] = leader
        for prompt in prompts:
            self._start(prompt, prefiller.recurrent)

    def _start(self, prompt: DistinctPrompt, recurrent: bool) -> None:
        if (held := self._held.get(prompt.variant)) is None:
            return
        length = common_length(held.tokens[:-1], prompt.tokens[:-1])
        if length == held.num_cached_tokens or not recurrent:  # a running state cannot be cropped
            prompt.num_cached_tokens, prompt.pieces, prompt.state = length, cut(held.pieces, 0, length), held.state
