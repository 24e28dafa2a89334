"""How a request steers CopT: by `copt_` options and its reasoning effort. None can name a file or a function."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hf_copt.common.prompting import THINKING_SWITCHES
from hf_copt.core.config import OPTIONS, CoptConfig, gate_name, is_on
from hf_copt.core.events import VerdictEvent
from hf_copt.core.formats.turns import encode_early_exit
from hf_copt.core.option import SWITCH, Server
from hf_copt.core.rows.questions import exit_threshold
from hf_copt.core.share import ThinkShare
from hf_copt.core.trace import CoptTrace
from hf_copt.core.validation import one_of, suggestion, whole_number
from hf_copt.serving.service import Service

PREFIX = "copt"
MAX_VALUE_CHARACTERS = 200
NEVER_THINK = {"tau_a": "inf", "draft_max_new_tokens": 0, "max_thinking_tokens": 0}
ALWAYS_THINK = {"draft": False}
BUDGET = "thinking_token_budget"  # vLLM's field

_OWN_SWITCHES = ("enabled", "return_draft")
_REQUESTED = {name: option.values for name, option in OPTIONS.items() if Server.REQUEST in option.server}
_SWITCHES = (*_OWN_SWITCHES, *(name for name, values in _REQUESTED.items() if values is SWITCH))
_LISTS = [name for name, values in _REQUESTED.items() if values.flag and values.flag.get("nargs") == "+"]
_NAMES = {f"{PREFIX}_{name}": name for name in (*_OWN_SWITCHES, *_REQUESTED)}
# What chat templates and other servers call a thinking budget. vLLM reads none of them.
_OTHER_BUDGETS = ("thinking_budget", "reasoning_budget", "max_thinking_tokens", "budget_tokens")
_EFFORTS = {"none": "none", "minimal": "low", "low": "low", "medium": "medium"}
_EFFORTS |= dict.fromkeys(("high", "xhigh", "max"), "high")


@dataclass(frozen=True)
class RequestOptions:
    """`config` holds options of `CoptConfig`, whose values it has still to check. `names_copt`: any key was ours."""

    enabled: bool = True
    return_draft: bool = False
    names_copt: bool = False
    effort: str = "medium"
    config: dict[str, Any] = field(default_factory=dict)

    @property
    def is_typical(self) -> bool:
        """Whether the request leaves CopT as the server has set it."""
        return self.effort == "medium" and not self.config


def is_ours(key: str) -> bool:
    return key == PREFIX or key.startswith(f"{PREFIX}_")


def read_options(body: Mapping[str, Any]) -> RequestOptions:
    """From a request's JSON, on any route. Options stand in `vllm_xargs`, or beside it."""
    extra, template = _object(body, "extra_body"), _object(body, "chat_template_kwargs")
    unread = [extra, _object(extra, "vllm_xargs"), _object(extra, "chat_template_kwargs"), template]
    misplaced = [key for place in unread for key in place if is_ours(key)]
    misplaced += [BUDGET for place in (*unread, _object(body, "vllm_xargs")) if place.get(BUDGET) is not None]
    for key in misplaced:
        raise ValueError(f"{key[:MAX_VALUE_CHARACTERS]!r} has no effect there. Put it at the top level of the request.")
    own: dict[str, Any] = {}
    for key, value in (*body.items(), *_object(body, "vllm_xargs").items()):
        if is_ours(key) and own.setdefault(_name(key, value), value) != value:
            raise ValueError(f"`{key}` is given twice, in `vllm_xargs` and beside it. Leave one out.")
    own |= {name: bool(own[name]) for name in _SWITCHES if name in own}
    for name, values in _REQUESTED.items():
        if name in own and values.names:
            one_of(f"{PREFIX}_{name}", own[name], values.names)
    names_copt, enabled = bool(own), own.pop("enabled", True)
    if own and not enabled:
        raise ValueError(f"`{PREFIX}_{next(iter(own))}` has no effect with {PREFIX}_enabled=false. Leave one out.")
    if budgets := _other_budgets(body, _object(body, "vllm_xargs"), *unread):
        own.setdefault("max_thinking_tokens", min(budgets))
    effort = _effort(body, no_budget=0 in (body.get(BUDGET), *budgets))
    return RequestOptions(enabled, own.pop("return_draft", False), names_copt, effort, own)


def _other_budgets(body: Mapping[str, Any], *places: Mapping[str, Any]) -> list[int]:
    """The thinking budgets that a request gives by other names than vLLM's. By custom, -1 is no limit."""
    given = [(name, place.get(name)) for place in (body, *places) for name in _OTHER_BUDGETS]
    given.append(("reasoning.max_tokens", _object(body, "reasoning").get("max_tokens")))
    return [whole_number(name, value, 0) for name, value in given if value not in (None, -1)]


def with_both_switches(template_args: dict[str, Any] | None, effort: str) -> dict[str, Any] | None:
    """The server switches thinking on under both names, so a request that sets one, or no effort, must set both."""
    args = template_args or {}
    given = [args[name] for name in THINKING_SWITCHES if name in args] + [False] * (effort == "none")
    return dict.fromkeys(THINKING_SWITCHES, given[0]) | args if given else template_args


def _object(body: Mapping[str, Any], name: str) -> dict[str, Any]:
    return value if isinstance(value := body.get(name), dict) else {}


def _name(key: str, value: Any) -> str:
    """The option that `key` names, if `value` may be passed on to it."""
    if key not in _NAMES:
        shown = key[:MAX_VALUE_CHARACTERS]
        raise ValueError(f"A request cannot set {shown!r}. {suggestion(shown, _NAMES)}")
    if len(str(value)) > MAX_VALUE_CHARACTERS:
        raise ValueError(f"`{key}` has more than {MAX_VALUE_CHARACTERS} characters. Shorten it.")
    if value is None or isinstance(value, dict) or (isinstance(value, list) and _NAMES[key] not in _LISTS):
        raise ValueError(f"`{key}` takes one value, but is {value!r}.")
    if _NAMES[key] in _SWITCHES and value not in (0, 1):
        raise ValueError(f"`{key}` must be true or false, but is {value!r}.")
    return _NAMES[key]


def _effort(body: Mapping[str, Any], no_budget: bool) -> str:
    if _object(body, "thinking").get("type") in ("disabled", "between_tools") or no_budget:
        return "none"
    inner = _object(body, "reasoning").get("effort") or _object(body, "output_config").get("effort")
    effort = body.get("reasoning_effort") or inner or "medium"
    one_of("reasoning_effort", effort, _EFFORTS)
    return _EFFORTS[effort]


class Steering:
    """From the server's options and a request's to those in force.

    Attributes:
        stored: The server's, as JSON types.
    """

    def __init__(self, service: Service, config: CoptConfig) -> None:
        self._service, self._config = service, config
        # With the gate named, a request that chooses another does not inherit its threshold.
        self._options: dict[str, Any] = config.to_dict() | {"gate": config.gate}
        self._share = config.tau_a if isinstance(config.tau_a, ThinkShare) else None
        if self._share:
            del self._options["tau_a"]
        self.stored = self._options | {"gate": gate_name(config.gate)}

    def config(self, asked: RequestOptions) -> CoptConfig:
        if asked.effort in ("none", "high"):
            return self.fixed(asked.config, NEVER_THINK if asked.effort == "none" else ALWAYS_THINK)
        low, config = asked.effort == "low", self._config
        options: dict[str, Any] = {}
        if self._share:
            options["tau_a"] = _ShareReader(self._share, self._share.share / (2 if low else 1))
        elif low and isinstance(config.tau_a, float):
            options["tau_a"] = max(2 * config.tau_a, config.tau_a / 2)
        if low and encode_early_exit(self._service.vocabulary, config.early_exit_text):
            own = config.early_exit if config.early_exit is not None and is_on(config.early_exit) else True
            options["early_exit"] = min(exit_threshold(own), exit_threshold(True)) / 2
        return self._service.config(self._options, options, asked.config)

    def fixed(self, *places: Mapping[str, Any]) -> CoptConfig:
        """The options of these places, in which the server's gate and its ways to think less have no say."""
        form = {name: value for name, value in self._options.items() if Server.FORM in OPTIONS[name].server}
        return self._service.config(form | {"gate": "logprob"}, *places)

    def count(self, verdict: VerdictEvent | CoptTrace, asked: RequestOptions) -> None:
        """Let a verdict move `--think-share`, as far as the request had no say in it."""
        if self._share and not any(Server.VERDICT in OPTIONS[name].server for name in asked.config):
            if verdict.score is not None and asked.effort != "none":
                self._share._threshold(verdict.gate, verdict.score)
            if asked.effort == "medium":
                self._share._count(not verdict.accepted)


class _ShareReader:
    """A threshold that follows a `ThinkShare` and does not move it, so that no one request can."""

    def __init__(self, shared: ThinkShare, share: float) -> None:
        self._shared, self.share = shared, share

    def _threshold(self, gate: str, score: float) -> float:
        return self._shared._snapshot(self.share)._threshold(gate, score)

    def _count(self, thinks: bool) -> None:
        """`Steering.count` does this, for the verdicts that stand for the traffic."""
