"""From an engine, a prompt and options to jobs. The server and the offline function both start here."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from hf_copt.core.calibrated import warn_of_other_use
from hf_copt.core.config import OPTION_NAMES, CoptConfig
from hf_copt.core.events import Event
from hf_copt.core.formats.turns import turn_end
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.in_force import config_for
from hf_copt.core.rows.rules import Role, Rules
from hf_copt.core.rows.setup import make_row
from hf_copt.serving.job import Job
from hf_copt.serving.sampling import check_sampling, is_constrained, sampling_settings
from hf_copt.serving.scoring import ENTROPY_TOKENS
from hf_copt.serving.worker.support import EXTENSION, WITHOUT_EXTENSION, max_states

DEFAULTS = {"show_draft": "never"}  # each chunk would be two more requests
MAX_WARNINGS = 8  # clients choose their sampling, and must not be able to fill the log


def resolve(
    model_name: str, vocabulary: Vocabulary, stored: Mapping[str, Any], *places: Any, advise: bool = True
) -> CoptConfig:
    """The options in force on vLLM, for a model whose generation config holds `stored`."""
    flat = {name: stored.get(name) for name in OPTION_NAMES}
    return config_for(model_name, vocabulary, places, [DEFAULTS, stored.get("copt_config"), flat], advise)


def needs_extension(config: CoptConfig) -> bool:
    return "kappa" in _gates(config) or (config.show_draft == "adaptive" and config.draft is not False)


def reads_entropy(config: CoptConfig) -> bool:
    """Whether verdicts depend on entropies, of which vLLM's public interfaces give only a lower bound."""
    return config.draft is not False and config.gate in ("entropy", "mixed")


def _gates(config: CoptConfig) -> set[object]:
    return set() if config.draft is False else {config.gate, *(config.record_gates or ())}


class Service:
    """What is known of one engine, from its `vllm_config` and its tokenizer."""

    def __init__(self, vllm_config: Any, tokenizer: Any) -> None:
        self.model = vllm_config.model_config
        self.vocabulary = Vocabulary(tokenizer)
        self.extension: bool = vllm_config.parallel_config.worker_extension_cls == EXTENSION
        self.max_jobs: int = vllm_config.scheduler_config.max_num_seqs
        self.max_states = max_states(vllm_config) if self.extension else 0
        self._warnings = 0
        self.stored: dict[str, Any] = self.model.try_get_generation_config()
        if self.model.logprobs_mode != "raw_logprobs":
            raise ValueError(
                f"CopT's gates read raw log-probabilities, but logprobs_mode is {self.model.logprobs_mode!r}. Leave "
                "that setting out."
            )

    def config(self, *places: Any) -> CoptConfig:
        """The options of these places, the later over the earlier. Raises if this engine cannot run them."""
        config = resolve(self.model.model, self.vocabulary, self.stored, *places)
        if needs_extension(config) and not self.extension:
            raise ValueError(
                "gate='kappa' and show_draft='adaptive' need hf-copt's worker extension, which this engine lacks. "
                f"Start it with `hf-copt serve --worker-extension`, or as LLM(worker_extension_cls={EXTENSION!r}, "
                f"enable_prompt_embeds=True). {WITHOUT_EXTENSION}"
            )
        entropy = {"entropy", "mixed"} & _gates(config)
        if entropy and not self.extension and 0 <= self.model.max_logprobs < ENTROPY_TOKENS:
            raise ValueError(f"The gate {entropy.pop()!r} needs max_logprobs of at least {ENTROPY_TOKENS}. Raise it.")
        return config

    def jobs(
        self,
        prompt: Sequence[int],
        params: Any,
        config: CoptConfig,
        first_index: int = 0,
        *,
        on_event: Callable[[Event], object] | None = None,
        streaming: bool = False,
        role: Role = "reply",
    ) -> list[Job]:
        """One job for each of the `params.n` replies to `prompt`. Their rows are numbered from `first_index`."""
        check_sampling(params, config)
        limit = self.model.max_model_len
        if (room := limit - len(prompt)) < 1:
            raise ValueError(f"A prompt has {len(prompt)} tokens, and max_model_len is {limit}. Shorten it.")
        if params.thinking_token_budget is not None:
            config = self.config(config, {"max_thinking_tokens": params.thinking_token_budget})
        self._check_calibration(config, sampling_settings(params), params.max_tokens or room)
        rules = Rules(
            config=config,
            vocabulary=self.vocabulary,
            max_new_tokens=params.max_tokens or room,
            end_ids=list(dict.fromkeys([*(() if params.ignore_eos else self._end_ids), *params.stop_token_ids])),
            stop_strings=params.stop,
            constrained=is_constrained(params),
            on_event=on_event,
            model_type=self.model.hf_text_config.model_type,
            vocab_size=self.model.get_vocab_size(),
            streaming=streaming,
            min_tokens=params.min_tokens,
            role=role,
        )
        rows = (make_row(first_index + choice, prompt, rules, room) for choice in range(params.n))
        jobs = [Job(list(prompt), row, params, self.extension, limit) for row in rows]
        if jobs[0].states > self.max_states:
            raise ValueError(
                f"The worker extension has room for drafts of {self.max_states - 1} tokens. Set `draft_max_new_tokens` "
                "to no more than that."
            )
        return jobs

    def _check_calibration(self, config: CoptConfig, sampling: dict[str, Any], budget: int) -> None:
        if config.calibrated_for and self._warnings < MAX_WARNINGS:
            settings = sampling | {"max_new_tokens": budget}
            self._warnings += warn_of_other_use(config.calibrated_for, self.model.model, settings)

    @cached_property
    def _end_ids(self) -> list[int]:
        """Those at which vLLM stops, after the one that ends a turn."""
        stored = self.stored.get("eos_token_id")
        ids = [turn_end(self.vocabulary), *(stored if isinstance(stored, list) else [stored])]
        return [token for token in (*ids, self.vocabulary.tokenizer.eos_token_id) if token is not None]
