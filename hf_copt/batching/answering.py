"""Keep a model's slots busy with a stream of prompts, and go on past those that cannot run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hf_copt.backends.protocol import Backend, budget_of, fitting_prompt
from hf_copt.core.trace import CoptTrace
from hf_copt.evaluation.data import Problem, Unreadable
from hf_copt.evaluation.runs.memory import free_memory, is_out_of_memory

TOO_LARGE = "it does not fit in memory even alone. Use a larger device, or a lower --max-new-tokens."
PLAIN_CHAT = [{"role": "user", "content": "Say hello."}]


@dataclass(frozen=True)
class Prompt:
    problem: Problem
    ids: list[int]


@dataclass(frozen=True)
class Failure:
    """Why a call ended early, and the prompts that were `running` then."""

    reason: str
    running: list[Prompt]


@dataclass(kw_only=True)
class Answerer:
    """It calls either `on_reply` or `on_error` for each problem, once, as soon as that is finished."""

    backend: Backend
    options: Mapping[str, Any]
    on_reply: Callable[[Prompt, CoptTrace], None]
    on_error: Callable[[Problem | Unreadable, str], None]
    say: Callable[[str], None]
    _has_replied: bool = False

    def answer(self, problems: Iterable[Problem | Unreadable], slots: int) -> None:
        prompts = self._prompts(problems)
        while failure := self._attempt(prompts, slots):
            # One prompt that is too large for the device says nothing of how many others fit.
            if self._recover(failure, slots) and failure.reason == TOO_LARGE:
                slots //= 2
                self.say(f"Out of memory: going on with {slots} at a time.")

    def _prompts(self, problems: Iterable[Problem | Unreadable]) -> Iterator[Prompt]:
        for problem in problems:
            if isinstance(problem, Unreadable):
                self.on_error(problem, problem.reason)
                continue
            try:
                ids = fitting_prompt(self.backend, problem.messages, problem.tools)
                budget_of(self.options, self.backend.positions, len(ids))
            except ValueError as error:
                self.on_error(problem, str(error))
            else:
                yield Prompt(problem, ids)

    def _attempt(self, prompts: Iterator[Prompt], slots: int) -> Failure | None:
        """Answer prompts until there are no more, or a call fails."""
        running: dict[int, Prompt] = {}

        def admitted() -> Iterator[list[int]]:
            for index, prompt in enumerate(prompts):
                running[index] = prompt
                yield prompt.ids

        try:
            for index, trace in self.backend.run(admitted(), {**self.options, "max_running_rows": slots}):
                self._has_replied = True
                self.on_reply(running.pop(index), trace)
        except (ValueError, RuntimeError, MemoryError) as error:
            if not running or not (isinstance(error, ValueError) or is_out_of_memory(error)):
                raise
            failure = Failure(str(error) if isinstance(error, ValueError) else TOO_LARGE, list(running.values()))
        else:
            return None
        free_memory()
        return failure

    def _recover(self, failure: Failure, slots: int) -> bool:
        """Run the interrupted prompts again, ever fewer at a time. Returns whether all of them were answered."""
        if slots == 1:
            self._check_options()
            for prompt in failure.running:
                self.on_error(prompt.problem, failure.reason)
            return False
        prompts, fewer, answered = iter(failure.running), max(1, len(failure.running) // 2), True
        while again := self._attempt(prompts, fewer):
            answered &= self._recover(again, fewer)
        return answered

    def _check_options(self) -> None:
        """Raise if even a plain question fails: then the fault is the command's, and no prompt is to be blamed."""
        if not self._has_replied:
            try:
                list(self.backend.run([self.backend.prompt_ids(PLAIN_CHAT)], {**self.options, "max_running_rows": 1}))
            except (RuntimeError, MemoryError) as error:
                if is_out_of_memory(error):
                    raise MemoryError(f"Even a short prompt fails: {TOO_LARGE}") from error
                raise
            self._has_replied = True
