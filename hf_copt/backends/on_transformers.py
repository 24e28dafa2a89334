"""The back end of the commands that runs on transformers."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_copt.backends.protocol import budget_of
from hf_copt.common.loading import load_model, load_tokenizer
from hf_copt.common.prompting import (
    STOCK_SAMPLING,
    Chat,
    ModelSource,
    Tools,
    check_folder,
    check_template_args,
    prompt_ids,
)
from hf_copt.core.calibrated import sampling_of
from hf_copt.core.config import DEFAULT_RUNNING_ROWS, OPTION_NAMES, CoptConfig
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.in_force import config_for
from hf_copt.core.rows.rules import Role
from hf_copt.core.trace import CoptTrace
from hf_copt.engine.call.support import position_limit
from hf_copt.engine.replies import generate_replies


@dataclass(frozen=True)
class TransformersBackend:
    """A model with its tokenizer and the arguments of its chat template."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    template_args: Mapping[str, Any]

    @classmethod
    def open(
        cls,
        model: ModelSource,
        tokenizer: PreTrainedTokenizerBase | None,
        template_args: Mapping[str, Any] | None,
        device: str,
        dtype: str,
        trust_remote_code: bool,
    ) -> "TransformersBackend":
        """Load `model` if it is a name or a folder, and its tokenizer unless one is given."""
        if isinstance(model, str | os.PathLike):
            check_folder(model)
            model, own = load_model(os.fspath(model), device, dtype, trust_remote_code)
            tokenizer = own if tokenizer is None else tokenizer
        elif (device, dtype) != ("auto", "auto"):
            raise ValueError("`device` and `dtype` say how to load a model by name. Leave them out for a loaded one.")
        elif tokenizer is None:
            if not model.name_or_path:
                raise ValueError("This model was not loaded from a name or a folder. Pass its `tokenizer`.")
            tokenizer = load_tokenizer(model.name_or_path, trust_remote_code)
        check_template_args(Vocabulary(tokenizer), template_args)
        return cls(model, tokenizer, template_args or {})

    @property
    def name(self) -> str:
        return self.model.name_or_path or ""

    @property
    def model_type(self) -> str:
        return self.model.config.get_text_config(decoder=True).model_type

    @property
    def positions(self) -> int:
        return position_limit(self.model)

    @property
    def defaults(self) -> dict[str, Any]:
        """The model's own generation config as JSON types. It applies wherever a call is silent."""
        return dict(json.loads(self.model.generation_config.to_json_string(), parse_constant=str))

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer)

    def config(self, options: Mapping[str, Any], advise: bool = True) -> CoptConfig:
        """CopT's options as `generate` would resolve them for this model. See `config_for`."""
        stored = self.model.generation_config
        places = [getattr(stored, "copt_config", None), {name: getattr(stored, name, None) for name in OPTION_NAMES}]
        return config_for(self.name, self.vocabulary, [options], places, advise)

    def sampling(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The sampling settings in force in a call with these `options`."""
        stored = {name: value for name, value in vars(self.model.generation_config).items() if value is not None}
        return sampling_of({**STOCK_SAMPLING, **stored, **options})

    def prompt_ids(self, chat: Chat, tools: Tools = ()) -> list[int]:
        return prompt_ids(self.vocabulary, chat, self.template_args, tools, self.positions)

    def run(
        self, prompts: Iterable[Sequence[int]], options: Mapping[str, Any], role: Role = "reply"
    ) -> Iterator[tuple[int, CoptTrace]]:
        arguments = {"max_running_rows": DEFAULT_RUNNING_ROWS, **options}
        if "max_new_tokens" not in arguments:
            arguments["max_new_tokens"] = partial(budget_of, options, self.positions)
            arguments.pop("max_length", None)
        if (allowed := arguments.pop("allowed_tokens", None)) is not None:
            arguments["prefix_allowed_tokens_fn"] = lambda *_: allowed
        for reply in generate_replies(self.model, prompts, role=role, tokenizer=self.tokenizer, **arguments):
            yield reply.index, reply.trace
