"""A command's model, which is loaded only when it is needed."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_copt.backends.on_transformers import TransformersBackend
from hf_copt.backends.on_vllm import vllm_loader
from hf_copt.backends.protocol import Backend
from hf_copt.common.defaults import DEFAULT_BATCH_SIZES
from hf_copt.common.loading import load_tokenizer
from hf_copt.common.prompting import ModelSource
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.validation import one_of, whole_number
from hf_copt.evaluation.runs.fingerprint import files_stamp, hashed
from hf_copt.evaluation.runs.settings import deciding_arguments
from hf_copt.evaluation.runs.workers import Workers


@dataclass(frozen=True)
class Source:
    """A model that is loaded when it is first needed. `name` is its Hub name or folder, unless it came loaded."""

    name: str | None
    tokenizer: PreTrainedTokenizerBase | None
    load: Callable[[], Backend]
    trust_remote_code: bool
    engine_args: Mapping[str, Any] | None = None

    @cached_property
    def backend(self) -> Backend:
        return self.load()

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        if self.tokenizer is None and self.name is not None and "backend" not in vars(self):
            return Vocabulary(load_tokenizer(self.name, self.trust_remote_code))
        return self.backend.vocabulary if self.tokenizer is None else Vocabulary(self.tokenizer)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without loading any weights."""
        return self._vocabulary.decode(ids)

    def stamp(self) -> str | None:
        """A hash that stays the same while the model's files and the way it is loaded do. `None` without files."""
        files = self.name and files_stamp(self.name)
        given = self.tokenizer and [getattr(self.tokenizer, "chat_template", None), self.tokenizer.get_vocab()]
        return files and hashed([files, given, *([self.engine_args] if self.engine_args else [])])

    def release(self) -> None:
        vars(self).pop("backend", None)


@dataclass(frozen=True)
class Loading:
    """The arguments that say how a command's model is loaded."""

    backend: str = "transformers"
    engine_args: Mapping[str, Any] | None = None
    device: str = "auto"
    dtype: str = "auto"
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        one_of("backend", self.backend, DEFAULT_BATCH_SIZES)
        if self.engine_args is not None and self.backend != "vllm":
            raise ValueError("--engine-args has no effect without --backend vllm. Add that.")

    @property
    def deciding_args(self) -> dict[str, Any] | None:
        """Those of `engine_args` that may change a reply."""
        return deciding_arguments(self.engine_args or {}) if self.backend == "vllm" else None

    def slots(self, batch_size: int | None) -> int:
        return whole_number("batch_size", DEFAULT_BATCH_SIZES[self.backend] if batch_size is None else batch_size, 1)

    def source(
        self,
        model: ModelSource,
        tokenizer: PreTrainedTokenizerBase | None,
        template_args: Mapping[str, Any],
        workers: Workers,
        copt: Mapping[str, Any],
        generation: Mapping[str, Any],
        gates: Sequence[str] | None = (),
    ) -> Source:
        """`copt`, `generation` and `gates` are what the model will be asked for, as `vllm_loader` takes them."""
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        if self.backend == "transformers":
            how = (self.device if name is None else workers.device, self.dtype, self.trust_remote_code)
            opening = partial(TransformersBackend.open, model, tokenizer, template_args, *how)
            return Source(name, tokenizer, opening, self.trust_remote_code)
        if name is None or tokenizer is not None or self.device != "auto" or workers.count > 1:
            raise ValueError(
                "With --backend vllm, give the model by name, and leave out `tokenizer`, --device and accelerate. For "
                """several GPUs, pass --engine-args '{"tensor_parallel_size": 2}'."""
            )
        loading = {"dtype": self.dtype, "trust_remote_code": self.trust_remote_code}
        load = vllm_loader(name, template_args, copt, gates, generation, engine_args=self.engine_args or {}, **loading)
        return Source(name, None, load, self.trust_remote_code, self.deciding_args)
