"""Run a group of problems, with a run's options and seed, and time its rows."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from hf_copt.backends.protocol import Backend, budget_of
from hf_copt.core.config import SELF_CHECK_OPTIONS, CoptConfig
from hf_copt.core.events import Phase
from hf_copt.core.formats.markers import Markers
from hf_copt.core.rows.questions import confirm_threshold, exit_threshold
from hf_copt.core.rows.row import Row
from hf_copt.core.rows.rules import Role, Rules
from hf_copt.core.rows.setup import make_row
from hf_copt.core.trace import CoptTrace
from hf_copt.evaluation.data import Problem
from hf_copt.evaluation.runs.settings import Settings
from hf_copt.evaluation.runs.timing import Cost, RowClock, Timeline

# For the replies whose scores are not read: this gate costs nothing.
UNSCORED: dict[str, Any] = dict.fromkeys(("record_gates", *SELF_CHECK_OPTIONS))
UNSCORED |= {"gate": "logprob", "show_draft": "never", "confirm": False}


@dataclass(frozen=True)
class Attempt:
    """One way to answer a problem."""

    trace: CoptTrace
    cost: Cost


def hides_draft(config: CoptConfig) -> bool:
    """Whether thinking after a rejection neither sees the draft nor shares a budget with it."""
    return config.draft is False or (config.show_draft == "never" and config.ensure_answer)


def exit_in_force(config: CoptConfig) -> float | None:
    return None if config.early_exit is None or config.early_exit is False else exit_threshold(config.early_exit)


def confirm_in_force(config: CoptConfig) -> float | None:
    off = config.confirm is False or config.draft is False
    return None if config.confirm is None or off else confirm_threshold(config.confirm)


class Caller:
    """The calls for some problems. Those with the same `draw` start from the same seed.

    Attributes:
        prompts: The tokens of each problem.
        markers: Those of the first, whose format all share.
        budget: `max_new_tokens`, which is the same in every call.
    """

    def __init__(
        self,
        problems: Sequence[Problem],
        backend: Backend,
        settings: Settings,
        config: CoptConfig,
        slots: int,
        on_token: Callable[[Phase], None],
    ) -> None:
        self.problems, self.backend, self.settings, self.config = problems, backend, settings, config
        self.prompts = [backend.prompt_ids(problem.messages, problem.tools) for problem in problems]
        self.budget = budget_of(settings.generation, backend.positions, max(map(len, self.prompts)))
        self._on_token = on_token
        self._generation = settings.generation | {"max_new_tokens": self.budget, "max_running_rows": slots}
        self._generation.pop("max_length", None)
        # What can be worked out afterwards is switched off, and the running score only recorded.
        swept = {"hedge": False, "early_exit": False, "give_up": math.inf, "calibrated_for": None}
        self._options: dict[str, Any] = config.to_dict() | swept
        end = backend.vocabulary.tokenizer.eos_token_id
        self._rules = Rules(
            config=config,
            vocabulary=backend.vocabulary,
            max_new_tokens=self.budget,
            end_ids=() if end is None else [end],
            model_type=backend.model_type,
        )
        self.markers = cast(Markers, self.row(0, {}).markers)
        self.has_room_to_think = not config.ensure_answer or self._rules.can_think(self.markers, 0, self.budget)

    def answer_reserve(self, draft_length: int) -> int:
        return self._rules.answer_reserve(draft_length, self.budget)

    def row(self, problem: int, options: Mapping[str, Any]) -> Row:
        """The row that a call with these `options`, and no scores, would start from."""
        rules = replace(self._rules, config=CoptConfig(**self._options | UNSCORED | dict(options)))
        prompt = self.prompts[problem]
        return make_row(problem, prompt, rules, self.backend.positions - len(prompt))

    def generate(
        self,
        options: Mapping[str, Any],
        prompts: Sequence[list[int]] | None = None,
        draw: int = 0,
        role: Role = "reply",
    ) -> list[tuple[CoptTrace, Timeline]]:
        """Each row of a call, by default on the problems' prompts. `None` in `options` unsets one of the run's."""
        traces, clock = self.clocked(options, self.prompts if prompts is None else prompts, draw, role)
        return list(zip(traces, clock.timelines(), strict=True))

    def clocked(
        self, options: Mapping[str, Any], prompts: Sequence[list[int]], draw: int = 0, role: Role = "reply"
    ) -> tuple[list[CoptTrace], RowClock]:
        clock = RowClock(self._on_token)
        merged = self._generation | self._options | dict(options) | {"on_event": clock}
        given = {name: value for name, value in merged.items() if value is not None}
        torch.manual_seed(hash((self.settings.seed, self.problems[0].index, draw)) % 2**32)
        with warnings.catch_warnings():
            # Some of these prompts are meant to be past the point of drafting.
            warnings.filterwarnings("ignore", "A prompt has closed thinking")
            traces = dict(self.backend.run(clock.admitting(prompts), given, role)) if prompts else {}
        return [traces[index] for index in range(len(prompts))], clock
