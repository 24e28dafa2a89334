"""Keep drafts and answers to a grammar, or to the tokens that a function allows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hf_copt.core.rows.choice import Choice
from hf_copt.core.rows.row import Row
from hf_copt.engine.compat import to_device


class Constraints:
    """Constraints on the draft and the answer. Each sees one row's prompt and that text alone.

    Args:
        prompts: As the caller gave them, with their padding, if they came as one tensor.
    """

    def __init__(
        self,
        prompts: Tensor | None,
        sequences_per_prompt: int,
        allowed_tokens: Callable[[int, Tensor], Sequence[int]] | None,
        factory: Callable[[], Callable[[Tensor, Tensor], Tensor]] | None,
    ) -> None:
        self._prompts, self._per_prompt = prompts, sequences_per_prompt
        self._allowed_tokens, self._factory = allowed_tokens, factory
        self._grammars: dict[tuple[int, bool], Callable[[Tensor, Tensor], Tensor]] = {}

    def __call__(self, running: list[Row], choices: list[Choice], scores: Tensor) -> Tensor:
        scores = scores.clone()
        for slot, row in enumerate(running):
            if not choices[slot].constrained:
                continue
            prompt = to_device(row.prompt.ids, scores.device) if self._prompts is None else self._prompts[row.index]
            seen = torch.cat([prompt, prompt.new_tensor(row.text)])
            if self._allowed_tokens is not None:
                allowed = list(self._allowed_tokens(row.index // self._per_prompt, seen))
                if not allowed:
                    raise ValueError(
                        f"`prefix_allowed_tokens_fn` allows no token for row {row.index}. Allow an end token at least."
                    )
                keep_only(scores[slot], allowed)
            if self._factory is not None:
                if not row.text:
                    self._grammars[row.index, row.past_draft] = self._factory()
                scores[slot] = self._grammars[row.index, row.past_draft](seen[None], scores[slot][None])[0]
        return scores

    def forget(self, row: Row) -> None:
        for past_draft in (False, True):
            self._grammars.pop((row.index, past_draft), None)


def keep_only(scores: Tensor, allowed: list[int]) -> None:
    """Rule out all other tokens in one row's `scores`. If processors ruled out these too, they come back."""
    kept = scores[allowed]
    scores.fill_(-torch.inf)
    scores[allowed] = torch.where(kept.isneginf().all(), 0.0, kept)
