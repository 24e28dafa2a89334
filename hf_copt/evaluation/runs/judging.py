"""Get a judge's verdicts for a run, and keep each one, so that none is asked for twice."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from hf_copt.common.loading import load_config
from hf_copt.evaluation.graders.grader import GRADING_REVISION
from hf_copt.evaluation.graders.judge import CONTROLS, Judge
from hf_copt.evaluation.runs.fingerprint import fingerprint, hashed
from hf_copt.evaluation.runs.memory import Shrinking
from hf_copt.evaluation.runs.plan import RunPlan
from hf_copt.evaluation.runs.store import RunFolder


@dataclass(frozen=True)
class Case:
    """A prompt for the judge, and the place of the row that it is about."""

    place: str
    prompt: str


def check_judge(plan: RunPlan) -> None:
    """Fail before anything is generated if the judge is not there, or cannot answer."""
    if plan.judge is not None and plan.judge.name is not None:
        load_config(plan.judge.name, plan.trust_remote_code)
    else:
        _judge(plan)


def identify_judge(plan: RunPlan) -> dict[str, str | None]:
    """The judge's name, and a hash that changes when it does. The evaluated model is checked already."""
    if plan.judge is None:
        return {"model": plan.settings.model, "hash": None}
    if plan.judge.name is None:
        return {"model": plan.judge.backend.name, "hash": hashed(fingerprint(plan.judge.backend))}
    if plan.judge.stamp() is None:
        _load(plan)  # which fetches its files
    return {"model": plan.judge.name, "hash": plan.judge.stamp()}


class Verdicts:
    """Those in a run's folder, and more from a judge that is loaded only if some are missing.

    Attributes:
        trusted: Whether the judge passed its test. `None` until it has had a case.
    """

    def __init__(self, plan: RunPlan, folder: RunFolder) -> None:
        self._plan, self._folder, self._known = plan, folder, folder.verdicts()
        self._batches = Shrinking(plan.batch_size, plan.say)
        self.trusted: bool | None = None

    @cached_property
    def _judge(self) -> Judge:
        return _load(self._plan)

    @cached_property
    def _identity(self) -> object:
        return identify_judge(self._plan)

    def of(self, cases: Sequence[Case]) -> Sequence[bool | None]:
        """The verdict on each case. A judge that fails its test gives none."""
        if cases and self.trusted is None:
            self._plan.say("The judge is grading the replies that no rule can.")
            self.trusted = self._passes_controls()
        return self._of(cases) if self.trusted else [None] * len(cases)

    def _of(self, cases: Sequence[Case]) -> list[bool]:
        missing = {key: case for case in cases if (key := self._key(case)) not in self._known}
        # Prompts of a like length waste least on padding.
        for found in self._batches.run(self._ask, sorted(missing.values(), key=lambda case: len(case.prompt))):
            self._folder.add_verdicts(found)
            self._known |= found
        return [self._known[self._key(case)] for case in cases]

    def _passes_controls(self) -> bool:
        try:
            return self._of([Case("The judge's test", prompt) for prompt in CONTROLS]) == list(CONTROLS.values())
        except ValueError as error:
            if self._plan.judge is not None or self._plan.settings.grader == "judge":
                raise
            # Nobody asked for this model as a judge, so its run stands without one.
            self._plan.warn(f"The model cannot judge free text, which stays unread. {error.__cause__ or error}")
            return False

    def _ask(self, cases: Sequence[Case]) -> dict[str, bool]:
        return dict(zip(map(self._key, cases), self._judge.same([case.prompt for case in cases]), strict=True))

    def _key(self, case: Case) -> str:
        return hashed([self._identity, GRADING_REVISION, case.prompt])


def _load(plan: RunPlan) -> Judge:
    if plan.judge is not None:
        plan.model.release()
        gc.collect()
    return _judge(plan)


def _judge(plan: RunPlan) -> Judge:
    return Judge(plan.model.backend, plan.copt) if plan.judge is None else Judge(plan.judge.backend, {})
