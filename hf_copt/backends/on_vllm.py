"""The back end of `batch`, `evaluate` and `calibrate` that runs on vLLM."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any

import torch

from hf_copt.backends.protocol import budget_of
from hf_copt.common.prompting import Chat, Tools, check_folder, check_template_args, prompt_ids
from hf_copt.core.calibrated import sampling_of
from hf_copt.core.config import OPTION_NAMES, CoptConfig, resolve_config
from hf_copt.core.rows.rules import Role
from hf_copt.core.trace import CoptTrace
from hf_copt.serving.job import Job
from hf_copt.serving.offline import finished_jobs, load_llm, service_of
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
        return prompt_ids(self.vocabulary, chat, self._template_args, tools, self.positions)

    def run(
        self, prompts: Iterable[Sequence[int]], options: Mapping[str, Any], role: Role = "reply"
    ) -> Iterator[tuple[int, CoptTrace]]:
        from vllm import SamplingParams

        others = dict(options)
        config = self._service.config({name: others.pop(name) for name in OPTION_NAMES if name in others})
        on_event, allowed = others.pop("on_event", None), others.pop("allowed_tokens", None)
        slots = others.pop("max_running_rows", None)
        check_generation(others)
        sampling, seed = self.sampling(others), int(torch.randint(1 << 62, ()))
        if not sampling.pop("do_sample"):
            sampling["temperature"] = 0.0

        def job(index: int, prompt: Sequence[int]) -> Job:
            params = SamplingParams(
                **sampling,
                max_tokens=budget_of(others, self.positions, len(prompt)),
                min_tokens=others.get("min_new_tokens", 0),
                stop=others.get("stop_strings"),
                allowed_token_ids=allowed,
                seed=seed,
            )
            return self._service.jobs(prompt, params, config, index, on_event=on_event, role=role)[0]

        return finished_jobs(self._llm, starmap(job, enumerate(prompts)), slots)


def vllm_loader(
    model: str,
    template_args: Mapping[str, Any],
    copt: Mapping[str, Any],
    gates: Sequence[str] | None,
    generation: Mapping[str, Any],
    **loading: Any,
) -> Callable[[], VllmBackend]:
    """Check a run's options now, and load later. `gates` are scored beside the one in force; `None` is any of them."""
    require_vllm()
    check_generation(generation)
    config = resolve_config(DEFAULTS, copt)
    # Without the extension the entropy is a lower bound, which would let more drafts stand than were calibrated for.
    calibrated_entropy = config.calibrated_for is not None and config.gate in ("entropy", "mixed")
    extension = gates is None or "kappa" in gates or needs_extension(config) or calibrated_entropy

    def load() -> VllmBackend:
        check_folder(model)
        backend = VllmBackend(load_llm(model, extension, **loading), template_args)
        check_template_args(backend.vocabulary, template_args)
        return backend

    return load
