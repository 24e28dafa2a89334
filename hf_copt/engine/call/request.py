"""Turn the arguments of a `generate` call into one checked request, with transformers' own preparation."""

import difflib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from transformers import (
    Cache,
    GenerationConfig,
    GenerationMixin,
    MaxTimeCriteria,
    PreTrainedModel,
    RepetitionPenaltyLogitsProcessor,
    StaticCache,
)

from hf_copt.core.calibrated import warn_of_other_use
from hf_copt.core.config import OPTION_NAMES, CoptConfig, resolve_config
from hf_copt.core.events import Event
from hf_copt.core.formats.turns import turn_end
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.rows.row import Row
from hf_copt.core.rows.rules import Role
from hf_copt.core.validation import generation_setting, whole_number
from hf_copt.core.window_config import WINDOW_OPTION_NAMES, ParallelCompConfig, resolve_window_config
from hf_copt.engine.call.options import take_options, take_places
from hf_copt.engine.call.support import check_model, refuse_arguments, warn_of_grammars
from hf_copt.engine.call.tokenizer import tokenizer_of
from hf_copt.engine.compat import CACHE_NAMES, end_ids, left_padded, pad_id, wants_synced_steps
from hf_copt.engine.decoding.processors import UnpaddedPenalty

# `generate` passes these on to a recipe after using them to load it.
_LOADER_OPTIONS = (
    *("custom_generate", "trust_remote_code", "revision", "code_revision", "local_files_only", "cache_dir"),
    *("force_download", "token", "proxies", "subfolder"),
)
PER_TOKEN_EXTRAS = ("position_ids", "token_type_ids", "mm_token_type_ids")
_PER_TOKEN = ("inputs", "input_ids", "inputs_embeds", "attention_mask", *PER_TOKEN_EXTRAS)
DEFAULT_NEW_TOKENS = 20
_STOCK_NAMES = frozenset(vars(GenerationConfig()))
_PLAIN_ARGUMENTS = ("constraint_factory", "on_event", "document_span", "document", "prompt_cache")
_MARKER_OPTIONS = ("thinking_format", "end_of_thinking_text", "restart_think_text", "restart_end_think_text")
_SLOTS = "max_running_rows"
_OWN_ARGUMENTS = ("copt_config", "parallel_comp_config", _SLOTS, *_PLAIN_ARGUMENTS)
# A recipe of another release has its own copy of the engine. Raise this when what a `PromptCache` holds, or how it is
# asked, changes.
PROMPT_CACHE_PROTOCOL = 1


@dataclass(frozen=True, kw_only=True)
class Request:
    """One call. Tensors and lists have a row for each returned sequence.

    Attributes:
        config: `None` if the rows are to be decoded in the ordinary way.
        indices: Each row's place in the call.
        ids: The prompts as given. They may be only the tail of `mask`, if `cache` holds the rest.
        model_inputs: What else the prompt's forward pass takes, such as positions and images.
        prompt_cache: A `PromptCache`, of this package or of a recipe's copy of it, or `None`.
        end_ids: The end tokens, with the one that ends a turn first.
        role: As in `Rules`. It is passed with a leading underscore, since it is no option of a user's.
    """

    model: PreTrainedModel
    config: CoptConfig | None
    window_config: ParallelCompConfig
    generation_config: Any
    vocabulary: Vocabulary
    indices: Sequence[int]
    ids: Tensor
    caller_device: torch.device
    mask: Tensor
    model_inputs: dict[str, Any]
    cache: Any
    cache_implementation: str | None
    prompt_cache: Any
    processors: Sequence[Any]
    criteria: Sequence[Any]
    stop_strings: Sequence[str]
    allowed_tokens: Callable[[int, Tensor], Sequence[int]] | None
    constraint_factory: Callable[[], Any] | None
    on_event: Callable[[Event], object] | None
    document_span: Any
    document: Any
    end_ids: list[int]
    max_running_rows: int | None
    role: Role
    synced: bool

    @property
    def has_document(self) -> bool:
        return self.config is None or self.document_span is not None or self.document is not None

    @property
    def holds_prefix(self) -> bool:
        return isinstance(self.cache, Cache) and int(self.cache.get_seq_length()) > 0

    @property
    def static_steps(self) -> bool:
        return self.cache_implementation == "static" or type(self.cache) is StaticCache

    @cached_property
    def prompts(self) -> list[list[int]]:
        """Each row's `ids` without their padding."""
        rows = zip(self.ids.tolist(), self.mask[:, -self.ids.shape[1] :].tolist(), strict=True)
        return [list(compress(ids, seen)) for ids, seen in rows]

    @property
    def extra_inputs(self) -> set[str]:
        """The names of the inputs that make a prompt more than its tokens, such as images."""
        # Text-only calls of vision models carry empty encoder outputs and token types.
        given = {name for name, value in self.model_inputs.items() if not _is_blank(value)}
        return given - {"position_ids", "logits_to_keep", "use_cache"}

    @property
    def max_new_tokens(self) -> int:
        return int(self.generation_config.max_length - self.ids.shape[1])

    def for_rows(self, rows: Sequence[Row]) -> "Request":
        """The request to prefill only `rows`, whose prompts are nothing but their tokens."""
        ids, mask = left_padded([row.prompt.ids for row in rows], pad_id(self.generation_config), self.ids.device)
        inputs = {name: value for name, value in self.model_inputs.items() if name in ("logits_to_keep", "use_cache")}
        axes = self.model_inputs.get("position_ids", self.ids).shape[:-2]
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0).expand(*axes, -1, -1)
        return replace(self, indices=[row.index for row in rows], ids=ids, mask=mask, model_inputs=inputs)


def read_request(model: Any, arguments: dict[str, Any], copt: bool) -> Request:
    """Check and prepare the `arguments` of a call. Nothing here runs the language model or changes the arguments."""
    kwargs = {name: value for name, value in arguments.items() if value is not None and name not in _LOADER_OPTIONS}
    # An explicit None overrides a stored value, as in stock `generate`.
    kwargs |= {name: None for name, value in arguments.items() if value is None and name in _STOCK_NAMES}
    stored = [config for config in (model.generation_config, kwargs.get("generation_config")) if config is not None]
    _check(model, kwargs, stored, copt)
    own = _take_own(model, kwargs, stored, copt)
    turn = _add_turn_end(model, kwargs, own["vocabulary"]) if copt else []
    prepared = _prepare(model, kwargs, has_document=own["document"] is not None or own["document_span"] is not None)
    settings = prepared["generation_config"]
    if copt:
        warn_of_other_use(own["config"].calibrated_for, model.name_or_path, vars(settings))
    if settings.max_time is not None and not any(type(c) is MaxTimeCriteria for c in own["criteria"]):
        own["criteria"].append(MaxTimeCriteria(settings.max_time))
    return Request(model=model, end_ids=list(dict.fromkeys([*turn, *end_ids(settings)])), **own, **prepared)


def _check(model: Any, kwargs: dict[str, Any], stored: list[Any], copt: bool) -> None:
    check_model(model)
    refuse_arguments(partial(generation_setting, model, kwargs))
    if not copt and (misplaced := [name for name in (*OPTION_NAMES, "copt_config") if name in kwargs]):
        raise ValueError(
            f"`{misplaced[0]}` is an option of CopT. Pass custom_generate='copt', which takes documents too."
        )
    names = [*kwargs, *(name for config in stored for name in vars(config))]
    _catch_misspellings(model, [name for name in names if name not in _STOCK_NAMES])
    given = [name for name in (*WINDOW_OPTION_NAMES, "parallel_comp_config") if name in kwargs]
    if given and not {"document", "document_span"} & kwargs.keys():
        raise ValueError(f"`{given[0]}` applies to a document. Mark one with `document_span=` or `document=`.")
    for name in ("constraint_factory", "on_event", "prefix_allowed_tokens_fn"):
        if name in kwargs and not callable(kwargs[name]):
            raise TypeError(f"`{name}` must be callable, but is {kwargs[name]!r}.")
    _check_prompt(kwargs)
    _check_prompt_cache(kwargs, stored)
    warn_of_grammars(kwargs.get("logits_processor", ()) if copt else ())


def _take_own(model: Any, kwargs: dict[str, Any], stored: list[Any], copt: bool) -> dict[str, Any]:
    """Remove from `kwargs` what this engine handles itself, and return it as fields of a `Request`."""

    def take_setting(name: str) -> Any:
        value = generation_setting(model, kwargs, name)
        if value is not None:
            kwargs[name] = None
        return value

    vocabulary = Vocabulary(kwargs.pop("tokenizer", None), partial(tokenizer_of, model))
    if (slots := generation_setting(model, kwargs, _SLOTS)) is not None:
        kwargs[_SLOTS] = whole_number(_SLOTS, slots, 1)
    config = take_options(model, kwargs, stored, vocabulary) if copt else None
    if config is not None and kwargs.get("_role") == "ordinary":  # only the markers are left, to tell thinking by
        markers = {name: getattr(config, name) for name in _MARKER_OPTIONS}
        config = resolve_config(markers | {"gate": "logprob", "ensure_answer": False})
    implementation = take_setting("cache_implementation")
    caches = [kwargs.pop(name) for name in CACHE_NAMES if name in kwargs]
    if caches and implementation not in (None, "hybrid"):  # which older checkpoints store, and which means nothing
        raise ValueError("Both a cache and `cache_implementation` were given. Pass only one of them.")
    return {
        "config": config,
        "window_config": resolve_window_config(
            *take_places(stored, kwargs, "parallel_comp_config", WINDOW_OPTION_NAMES)
        ),
        "vocabulary": vocabulary,
        "cache": caches[0] if caches else None,
        "cache_implementation": implementation,
        "criteria": list(kwargs.pop("stopping_criteria", ())),
        "stop_strings": _stop_strings(take_setting("stop_strings")),
        "allowed_tokens": kwargs.pop("prefix_allowed_tokens_fn", None),
        _SLOTS: kwargs.pop(_SLOTS, None),
        "role": kwargs.pop("_role", "reply"),
        "synced": _is_synced(model, kwargs.pop("synced_gpus", None)),
        **{name: kwargs.pop(name, None) for name in _PLAIN_ARGUMENTS},
    }


def _add_turn_end(model: Any, kwargs: dict[str, Any], vocabulary: Vocabulary) -> list[int]:
    """Make the token that ends a turn an end token, unless the call chooses its own. Returns what was added."""
    stored = model.generation_config.eos_token_id
    # A pipeline may pass a copy of the model's own config, which is no choice of the caller's.
    if "eos_token_id" in kwargs or getattr(kwargs.get("generation_config"), "eos_token_id", None) not in (None, stored):
        return []
    ends = [] if stored is None else torch.as_tensor(stored).flatten().tolist()
    token = turn_end(vocabulary)
    if token is None or token in ends or token >= model.config.get_text_config(decoder=True).vocab_size:
        return []
    kwargs["eos_token_id"] = [*ends, token]
    return [token]


def _prepare(model: Any, kwargs: dict[str, Any], has_document: bool) -> dict[str, Any]:
    """What transformers makes of its own arguments, as fields of a `Request`."""
    caller_device = kwargs["inputs" if "inputs" in kwargs else "input_ids"].device
    for name in _PER_TOKEN:
        if name in kwargs and model.device.type != "meta":
            kwargs[name] = kwargs[name].to(model.device)
    if has_document and all(generation_setting(model, kwargs, n) is None for n in ("max_new_tokens", "max_length")):
        kwargs["max_new_tokens"] = DEFAULT_NEW_TOKENS  # transformers would cap its default at the model's positions

    ids, processors, generation_config, model_inputs = GenerationMixin.generate(
        model, custom_generate=_prepared, **kwargs
    )
    for index, processor in enumerate(processors):
        if type(processor) is RepetitionPenaltyLogitsProcessor and processor not in kwargs.get("logits_processor", ()):
            processors[index] = UnpaddedPenalty(processor.penalty)
    mask = model_inputs.pop("attention_mask", None)
    if mask is None:
        mask = ids.new_ones(len(ids), kwargs.get("attention_mask", ids).shape[1])
    return {
        "generation_config": generation_config,
        "indices": range(len(ids)),
        "ids": ids,
        "caller_device": caller_device,
        "mask": mask.to(ids.device, torch.bool, copy=True),
        "model_inputs": {name: value for name, value in model_inputs.items() if name not in CACHE_NAMES},
        "processors": processors,
    }


def _is_blank(value: object) -> bool:
    if isinstance(value, dict):
        return all(item is None for item in value.values())
    return isinstance(value, Tensor) and not bool(value.any())


def _prepared(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **kwargs: Any
) -> Any:
    """Stands in for a decoding method, to collect what `generate` has prepared for one."""
    return input_ids, logits_processor, generation_config, kwargs


def _catch_misspellings(model: Any, names: list[str]) -> None:
    own = (*OPTION_NAMES, *WINDOW_OPTION_NAMES, *_OWN_ARGUMENTS)
    known = {*inspect.signature(model.forward).parameters, *inspect.signature(GenerationMixin.generate).parameters}
    for name in names:
        if name not in own and name not in known and (near := difflib.get_close_matches(name.lower(), own, 1, 0.8)):
            raise ValueError(f"There is no option `{name}`. Did you mean `{near[0]}`?")


def _stop_strings(given: Any) -> list[str]:
    strings = [given] if isinstance(given, str) else list(given or ())
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"`stop_strings` must be a string or a list of strings, none of them empty, but is {given!r}.")
    return strings


def _is_synced(model: Any, given: bool | None) -> bool:
    synced = wants_synced_steps(model, given)
    if synced and not torch.distributed.is_initialized():
        raise ValueError("`synced_gpus=True` needs a process group. Launch with torchrun or accelerate, or drop it.")
    return synced


def _check_prompt_cache(kwargs: dict[str, Any], stored: list[Any]) -> None:
    if any(getattr(config, "prompt_cache", None) is not None for config in stored):
        raise ValueError("A generation config has `prompt_cache`, where it would have no effect. Pass it to the call.")
    for name in CACHE_NAMES:
        if _is_prompt_cache(kwargs.get(name)):
            raise TypeError(f"A `PromptCache` was passed as `{name}`. Pass it as `prompt_cache`.")
    if (given := kwargs.get("prompt_cache")) is None:
        return
    if not _is_prompt_cache(given):
        raise TypeError(f"`prompt_cache` must be an `hf_copt.PromptCache()`, but is {given!r}.")
    if given._protocol != PROMPT_CACHE_PROTOCOL:
        raise ValueError(
            "`prompt_cache` comes from another release of hf-copt than this recipe, and they do not fit. Build the "
            "recipe again, or pass custom_generate='copt'."
        )


def _is_prompt_cache(value: object) -> bool:
    # Not by class: a self-contained recipe has its own copy of it.
    return hasattr(value, "_visit") and hasattr(value, "_protocol") and not isinstance(value, type)


def _check_prompt(kwargs: dict[str, Any]) -> None:
    ids, mask = kwargs.get("inputs", kwargs.get("input_ids")), kwargs.get("attention_mask")
    if ids is None and "inputs_embeds" in kwargs:
        raise ValueError("`inputs_embeds` without `input_ids` is not supported: the prompt has to be read. Pass both.")
    if ids is not None and not (isinstance(ids, Tensor) and ids.ndim == 2):
        raise TypeError("`input_ids` must be a tensor of (rows, tokens). Tokenise with return_tensors='pt'.")
    if ids is None or ids.numel() == 0 or (mask is not None and not bool(mask[:, -ids.shape[1] :].any(-1).all())):
        raise ValueError("A prompt is empty. Pass `input_ids` with at least one token that is not padding in each row.")
    if mask is not None and (mask.ndim != 2 or len(mask) != len(ids) or mask.shape[1] < ids.shape[1]):
        raise ValueError(f"`attention_mask` is {tuple(mask.shape)}, but must cover `input_ids`, {tuple(ids.shape)}.")
