"""The back end of `evaluate` and `calibrate` that runs on vLLM."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hf_copt.common.prompting import Chat, Tools, check_folder, check_template_args, default_budget, prompt_ids
from hf_copt.core.calibrated import sampling_of
from hf_copt.core.config import OPTION_NAMES, CoptConfig, resolve_config
from hf_copt.core.trace import CoptTrace
from hf_copt.serving.offline import load_llm, run_jobs, service_of
from hf_copt.serving.service import DEFAULTS, needs_extension, resolve
from hf_copt.serving.worker.support import require_vllm

GENERATION_OPTIONS = (
    *("max_new_tokens", "min_new_tokens", "stop_strings"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
)


def check_generation(options: Mapping[str, Any]) -> None:
    if unknown := [name for name in options if name not in GENERATION_OPTIONS]:
        raise ValueError(
            f"`{unknown[0]}` does not work with --backend vllm, which takes {', '.join(GENERATION_OPTIONS)}."
        )


class VllmBackend:
    """A `Backend`. Its options have transformers' names, and `show_draft` is `"never"` by default, as on the server."""

    def __init__(self, llm: Any, template_args: Mapping[str, Any]) -> None:
        self._llm, self._service, self._template_args = llm, service_of(llm), template_args
        self.vocabulary, self._model = self._service.vocabulary, self._service.model
        self.name: str = self._model.model
        self.model_type: str = self._model.hf_text_config.model_type
        self.positions: int = self._model.max_model_len
        self.defaults: dict[str, Any] = self._service.stored
        self.device = torch.device(llm.llm_engine.vllm_config.device_config.device)
        self.dtype: torch.dtype = self._model.dtype

    def identity(self) -> dict[str, Any]:
        """What tells this engine's model from another of its name. Its weights are in other processes."""
        config = self._model.hf_config
        return {
            "weights": [getattr(config, "_commit_hash", None), self._model.quantization],
            "config": [config.to_diff_dict() | {"transformers_version": None}, self.positions],
        }

    def config(self, options: Mapping[str, Any], advise: bool = True) -> CoptConfig:
        return resolve(self.name, self.vocabulary, self.defaults, options, advise=advise)

    def sampling(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return sampling_of({**self.defaults, **options})

    def prompt_ids(self, chat: Chat, tools: Tools = ()) -> list[int]:
        return prompt_ids(self.vocabulary, chat, self._template_args, tools)

    def inputs(self, chats: Sequence[Chat]) -> dict[str, Any]:
        return self.padded([self.prompt_ids(chat) for chat in chats])

    def padded(self, prompts: Sequence[list[int]]) -> dict[str, Any]:
        return {"input_ids": prompts}

    def traces(self, inputs: Mapping[str, Any], **options: Any) -> list[CoptTrace]:
        """Sampling follows `torch.manual_seed`, as that of `generate` does."""
        from vllm import SamplingParams

        config = self._service.config({name: options.pop(name) for name in OPTION_NAMES if name in options})
        hooks = {"on_event": options.pop("on_event", None)}
        hooks["role"] = options.pop("_role", "reply")
        allowed = options.pop("allowed_tokens", None)
        check_generation(options)
        prompts, sampling = inputs["input_ids"], self.sampling(options)
        if not sampling.pop("do_sample"):
            sampling["temperature"] = 0.0
        params = SamplingParams(
            **sampling,
            max_tokens=options.get("max_new_tokens") or default_budget(self.positions, max(map(len, prompts))),
            min_tokens=options.get("min_new_tokens", 0),
            stop=options.get("stop_strings"),
            allowed_token_ids=allowed,
            seed=int(torch.randint(1 << 62, ())),
        )
        jobs = [self._service.jobs(prompt, params, config, row, **hooks)[0] for row, prompt in enumerate(prompts)]
        return run_jobs(self._llm, jobs)


def vllm_loader(
    model: str,
    template_args: Mapping[str, Any],
    copt: Mapping[str, Any],
    gates: Sequence[str] | None,
    generation: Mapping[str, Any],
    **loading: Any,
) -> Callable[[], VllmBackend]:
    """Check a run's options now, and load later. `gates` are scored beside the one in force; `None` is all of them."""
    require_vllm()
    check_generation(generation)
    extension = gates is None or "kappa" in gates or needs_extension(resolve_config(DEFAULTS, copt))

    def load() -> VllmBackend:
        check_folder(model)
        backend = VllmBackend(load_llm(model, extension, **loading), template_args)
        check_template_args(backend.vocabulary, template_args)
        return backend

    return load
