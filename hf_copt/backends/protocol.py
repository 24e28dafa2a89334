"""What the commands need of a model, on any back end."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch

from hf_copt.common.prompting import Chat, Tools
from hf_copt.core.config import CoptConfig
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.trace import CoptTrace


class Backend(Protocol):
    """What `evaluate` and `calibrate` need of a model. `TransformersBackend` says what each part is."""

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
    def inputs(self, chats: Sequence[Chat]) -> dict[str, Any]: ...
    def padded(self, prompts: Sequence[list[int]]) -> dict[str, Any]: ...
    def traces(self, inputs: Mapping[str, Any], **options: Any) -> list[CoptTrace]: ...


def check_length(backend: Backend, ids: Sequence[int]) -> None:
    if len(ids) >= (limit := backend.positions):
        raise ValueError(
            f"the prompt has {len(ids):,} tokens, and the model has only {limit:,} positions. Shorten it, "
            "or remove the row."
        )
