"""What the commands need of a model, on any back end."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

from hf_copt.common.prompting import Chat, Tools, default_budget
from hf_copt.core.config import CoptConfig
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.rows.rules import Role
from hf_copt.core.trace import CoptTrace
from hf_copt.engine.call.room import budget_within


class Backend(Protocol):
    """What `batch`, `evaluate` and `calibrate` need of a model. `TransformersBackend` says what each part is."""

    @property
    def name(self) -> str: ...
    @property
    def vocabulary(self) -> Vocabulary: ...
    @property
    def model_type(self) -> str: ...
    @property
    def positions(self) -> int: ...
    @property
    def defaults(self) -> dict[str, Any]: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def config(self, options: Mapping[str, Any], advise: bool = True) -> CoptConfig: ...
    def sampling(self, options: Mapping[str, Any]) -> dict[str, Any]: ...
    def prompt_ids(self, chat: Chat, tools: Tools = ()) -> list[int]: ...

    def run(
        self, prompts: Iterable[Sequence[int]], options: Mapping[str, Any], role: Role = "reply"
    ) -> Iterator[tuple[int, CoptTrace]]:
        """Yield each prompt's place among `prompts`, and its trace, as its row finishes.

        A prompt is read only when a slot is free for it. Sampling follows `torch.manual_seed`.

        Args:
            options: Those of `generate`, by transformers' names, with `max_running_rows` for the number of slots, and
                `allowed_tokens`: the only ones for drafts and answers. The budget is `budget_of` each prompt.
        """


def budget_of(options: Mapping[str, Any], positions: int, prompt_length: int) -> int:
    """The `max_new_tokens` that `options` give a prompt of this length."""
    if "max_new_tokens" in options:
        return int(options["max_new_tokens"])
    if "max_length" in options:
        return budget_within(options["max_length"], prompt_length)
    return default_budget(positions, prompt_length)


def fitting_prompt(backend: Backend, chat: Chat, tools: Tools = ()) -> list[int]:
    """The chat's tokens. Raises `ValueError` if they leave the model no room to reply."""
    ids = backend.prompt_ids(chat, tools)
    if len(ids) >= (limit := backend.positions):
        raise ValueError(
            f"the prompt has {len(ids):,} tokens, and the model has only {limit:,} positions. Shorten it, "
            "or remove the row."
        )
    return ids
