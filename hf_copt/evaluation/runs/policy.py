"""A choice of CopT's options that can be tried on a run's replies, and the keys under which those are stored."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hf_copt.core.presets import AUTO
from hf_copt.core.validation import stored_threshold

# Strict JSON has no infinities, so they are stored as "inf" and "-inf".
Threshold = float | str
_THRESHOLDS = ("tau_a", "confirm", "early_exit", "give_up")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Each field is the option of that name, with `None` for off.

    Attributes:
        draft_max_new_tokens: A cap below the one with which the drafts were generated.
        show_draft: `"never"` to hide a draft that the run showed to its thinking.
        hedge: The draft tokens after which thinking starts beside the draft.
    """

    gate: str
    tau_a: float = -math.inf
    tau_r: Threshold | None = None
    draft: bool = True
    confirm: float | None = None
    early_exit: float | None = None
    give_up: float | None = None
    draft_max_new_tokens: int | None = None
    show_draft: str | None = None
    hedge: int | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Policy":
        """From the options with which a run's drafts were generated, as JSON has them."""
        hedge = options.get("hedge", False)
        limits: dict[str, Any] = {name: float(options[name]) for name in _THRESHOLDS if options.get(name) is not None}
        return cls(
            gate=options["gate"],
            tau_r=options["tau_r"],
            draft=options.get("draft", True),
            hedge=None if hedge is False else 0 if hedge is True or hedge == AUTO else hedge,
            **limits,
        )

    def chosen(self) -> dict[str, Any]:
        """What calibration chooses, as strict JSON types. An option that is off is left out."""
        thresholds = {name: stored_threshold(value) for name in _THRESHOLDS if (value := vars(self)[name]) is not None}
        others = {
            "tau_r": self.tau_r,
            "draft_max_new_tokens": self.draft_max_new_tokens,
            "show_draft": self.show_draft,
            "draft": None if self.draft else False,
        }
        return {"gate": self.gate, **thresholds, **{name: value for name, value in others.items() if value is not None}}


def copt_key(tau_r: Threshold | None) -> str:
    return "copt" if tau_r is None else f"copt tau_r={tau_r}"


def budget_key(budget: int) -> str:
    return f"budget {budget}"


def thought_key(early_exit: float | None, after_draft: bool = False, confirm: float | None = None) -> str:
    """Thinking `after_draft` may `confirm` it. It leaves a short draft's answer less room, and so may go on longer."""
    key = "always" if early_exit is None else f"exit {early_exit}"
    return key if not after_draft else f"{key} after draft" if confirm is None else f"{key} confirming"
