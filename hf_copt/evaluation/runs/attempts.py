"""Generate, for a group of problems, the few replies from which every method's result can be put together."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from hf_copt.common.prompting import THINKING_SWITCHES, prompt_ids
from hf_copt.core.config import SELF_CHECK_OPTIONS
from hf_copt.core.formats.detection import prompt_state
from hf_copt.core.gates import GATES
from hf_copt.core.in_force import can_self_check
from hf_copt.core.rows.rules import Role
from hf_copt.core.trace import CoptTrace
from hf_copt.evaluation.runs.generating import UNSCORED, Attempt, Caller, confirm_in_force, exit_in_force, hides_draft
from hf_copt.evaluation.runs.policy import budget_key, copt_key, thought_key
from hf_copt.evaluation.runs.settings import DEFAULT_GATES
from hf_copt.evaluation.runs.thoughts import Thoughts
from hf_copt.evaluation.runs.timing import Cost, Timeline

NEVER_THINK = {**UNSCORED, "draft": True, "tau_a": math.inf, "draft_max_new_tokens": 0}
# Two greedy drafts always agree, so in a greedy run the second is sampled.
SECOND_DRAFT_SAMPLING = {"do_sample": True, "temperature": 0.7}
# It rejects every draft, as -inf does, but has a gate judge a draft that reaches its cap.
REJECT_ALL = -sys.float_info.max
MOST_REDRAWS = 4
SIDE_TOKENS = ("self_check_tokens", "result_tokens")
WAITS = ("reply_seconds", "first_token_seconds")

Record = dict[str, Any]


def generate_rows(caller: Caller, exits: Sequence[float], thinking_off: bool) -> list[Record]:
    """One row of results.jsonl for each problem, not yet graded.

    Args:
        exits: The thresholds of `early_exit` to get answers for.
        thinking_off: Whether never thinking is the chat template's own mode for that, if it has one.
    """
    settings, config = caller.settings, caller.config
    if any(caller.row(at, {}).continues for at in range(len(caller.prompts))):
        raise ValueError(
            "the chat template closes thinking, so CopT cannot run. Switch it on with --template-arg, such as "
            "--template-arg thinking=true."
        )
    if not (settings.drafts_only or caller.has_room_to_think):
        raise ValueError("the budget leaves no room to think. Raise --max-new-tokens.")
    # Thinking that never sees the draft is that of always thinking, so it is done once.
    shared = settings.drafts_only or hides_draft(config)
    role: Role = "draft" if shared else "reply"
    rejecting: dict[str, Any] = {"tau_a": REJECT_ALL, "tau_r": settings.tau_r[0]}
    rejecting["record_gates"] = [*_scored_gates(caller), *(config.record_gates or ())]
    if config.draft is False:
        first = [_no_draft(caller)] * len(caller.prompts)
    else:
        first = caller.generate(rejecting, role=role)
    rows = [_row(caller, at, *drafted) for at, drafted in enumerate(first)]
    drafts, traces = _whole(first), [trace for trace, _ in first]
    if config.ensure_answer and config.draft_max_new_tokens:
        _judge_at_cap(caller, rows, traces, rejecting)
    _finish_drafts(caller, rows, traces)
    attempts = {copt_key(settings.tau_r[0]): dict(enumerate(drafts))}
    if not settings.drafts_only:
        thoughts = _thoughts(caller, rows, [draft.trace for draft in drafts], exits)
        attempts |= {key: dict(enumerate(replies)) for key, replies in thoughts.items()}
        after = thoughts[thought_key(exit_in_force(config), True, confirm_in_force(config))]
        for tau_r in settings.tau_r if shared else settings.tau_r[1:]:
            replies = map(_then, drafts, after) if shared else _whole(caller.generate(rejecting | {"tau_r": tau_r}))
            attempts[copt_key(tau_r)] = dict(enumerate(replies))
        if "never" in settings.methods:
            attempts["never"] = _never(caller, traces, thinking_off)
        if "agreement" in settings.methods:
            attempts["second draft"] = _second_drafts(caller, traces)
    for at, row in enumerate(rows):
        own = {key: replies[at] for key, replies in attempts.items() if at in replies}
        row["attempts"] |= {key: _stored(attempt) for key, attempt in own.items() if not _implied(key, own)}
    return rows


def _no_draft(caller: Caller) -> tuple[CoptTrace, Timeline]:
    """With `draft=False`, a draft that costs nothing and never stands."""
    row = caller.row(0, {})
    row.interrupt("cancelled")
    return row.trace(), Timeline()


def _judge_at_cap(
    caller: Caller, rows: Sequence[Record], traces: list[CoptTrace], rejecting: Mapping[str, Any]
) -> None:
    """Every gate but kappa judges a draft at its cap. Put the drafts with those scores in `rows` and `traces`.

    With kappa in force they have none. They are then drawn until they reach the cap again, so that long drafts keep
    their share.
    """
    cap = caller.config.draft_max_new_tokens
    gate, *others = [each for each in rejecting["record_gates"] if each != "kappa"] or ["logprob"]
    options = {"gate": gate, "record_gates": others or None, "tau_a": REJECT_ALL}
    unread = [at for at, trace in enumerate(traces) if trace.verdict == "cap" and trace.gate == "kappa"]
    for draw in range(MOST_REDRAWS):
        replies = caller.generate(options, [caller.prompts[at] for at in unread], -2 - draw, role="draft")
        for at, (trace, timeline) in zip(list(unread), replies, strict=True):
            if trace.draft_tokens >= cap:
                unread.remove(at)
                traces[at], judged, attempts = trace, _row(caller, at, trace, timeline), rows[at]["attempts"]
                rows[at] |= {name: judged[name] for name in ("scores", "draft_logprob", *SIDE_TOKENS)}
                attempts |= {"rejected draft": attempts["draft"], "draft": judged["attempts"]["draft"]}
    for row, trace in zip(rows, traces, strict=True):
        if _is_cut(trace, cap) and cap < (caller.config.judge_after or math.inf):
            row["scores"].pop("kappa", None)
            row |= {"capped": True, "kappa_a": None}


def _finish_drafts(caller: Caller, rows: Sequence[Record], traces: Sequence[CoptTrace]) -> None:
    """A draft that was judged under way was cut there. Add to its row how it goes on if it passes."""
    config = caller.config
    judged_at = min(config.judge_after or math.inf, config.draft_max_new_tokens or math.inf)
    if not (cut := {at: each for at, each in enumerate(traces) if _is_cut(each, judged_at)}):
        return
    written = int(judged_at) + (0 if caller.markers.format.phrases else len(caller.markers.draft_lead))
    least = caller.settings.generation.get("min_new_tokens")
    left = {"max_new_tokens": max(1, caller.budget - written), "min_new_tokens": least and max(0, least - written)}
    prompts = [caller.prompts[at] + each.raw_ids[: each.draft_steps] for at, each in cut.items()]
    rests, clock = caller.clocked(UNSCORED | left, prompts, -1, role="ordinary")
    timelines = clock.timelines((at, 0) for at in range(len(cut)))  # A real call would not prefill the draft.
    for (at, begun), rest, timeline in zip(cut.items(), rests, timelines, strict=True):
        attempts, cost = rows[at]["attempts"], timeline.whole()
        draft, ids = attempts["draft"], begun.raw_ids[begun.draft_steps - begun.draft_tokens : begun.draft_steps]
        text = caller.backend.vocabulary.decode(ids + rest.raw_ids[: -1 if rest.finish_reason == "eos" else None])
        whole = {name: draft[name] + getattr(cost, name) for name in ("tokens", "steps", "seconds", "reply_seconds")}
        ungated = draft["ungated"] | {"reply_seconds": draft["ungated"]["reply_seconds"] + cost.reply_seconds}
        attempts.setdefault("rejected draft", draft)
        attempts["draft"] = draft | whole | {"text": text.strip(), "completed": rest.completed, "ungated": ungated}


def _is_cut(draft: CoptTrace, length: float) -> bool:
    """Whether its score at this `length` rejected it."""
    return bool(draft.scores) and draft.draft_tokens >= length and not draft.stood


def _scored_gates(caller: Caller) -> list[str]:
    """The built-in gates that score each draft, whichever is in force."""
    gates = caller.settings.gates
    if gates is not None and gates != DEFAULT_GATES:
        return gates
    asks = can_self_check(caller.backend.vocabulary, caller.config)
    return [name for name in gates or GATES if asks or "self_check" not in GATES[name].needs]


def _finished(trace: CoptTrace) -> bool:
    """Whether the draft has text and came to its own end, so that a gate has something to judge."""
    return bool(trace.scores) or trace.verdict == "too_short"


def _thoughts(
    caller: Caller, rows: Sequence[Record], drafts: Sequence[CoptTrace], exits: Sequence[float]
) -> dict[str, list[Attempt]]:
    thoughts, replies = Thoughts(caller, bool(exits), drafts), {}
    reserves = [caller.answer_reserve(_expected_answer(caller, row)) for row in rows]
    for threshold in (None, *exits):
        options = {"early_exit": False if threshold is None else threshold}
        replies[thought_key(threshold)] = thoughts.replies([options] * len(rows))
        after = [options | {"min_answer_tokens": reserve} for reserve in reserves]
        replies[thought_key(threshold, after_draft=True)] = thoughts.replies(after)
        if (confirm := confirm_in_force(caller.config)) is not None:
            confirming = thoughts.replies([each | thoughts.confirming(confirm) for each in after])
            replies[thought_key(threshold, True, confirm)] = list(map(_answered_by, drafts, confirming))
    for budget in caller.settings.thinking_budgets:
        cap = min(budget, caller.config.max_thinking_tokens or budget)
        replies[budget_key(budget)] = thoughts.replies([{"max_thinking_tokens": cap}] * len(rows))
    for at, row in enumerate(rows):
        row["side_passes"] = thoughts.side_passes(at)
    return replies


def _answered_by(draft: CoptTrace, thought: Attempt) -> Attempt:
    """A `thought` that has confirmed its `draft` has that as its answer."""
    if not thought.trace.confirmed:
        return thought
    trace = replace(thought.trace, answer=draft.draft, answer_tokens=draft.draft_tokens, finish_reason="eos")
    return replace(thought, trace=trace)


def _expected_answer(caller: Caller, row: Record) -> int:
    """A draft that was judged before its end says nothing of the answer's length."""
    cut = row["verdict"] == "no_draft" or row["draft_tokens"] >= (caller.config.judge_after or math.inf)
    return caller.budget if cut else int(row["draft_tokens"])


def _never(caller: Caller, drafts: Sequence[CoptTrace], thinking_off: bool) -> dict[int, Attempt]:
    """The rows in which never thinking is not simply the draft."""
    if thinking_off and (prompts := _thinking_off_prompts(caller)):
        return dict(enumerate(_whole(caller.generate(NEVER_THINK, prompts))))
    rows = [row for row, draft in enumerate(drafts) if not _finished(draft)]
    if rows and _samples(caller):  # Sampling only the long ones again would favour short replies.
        rows = list(range(len(drafts)))
    return _ungated(caller, NEVER_THINK, rows, draw=0)


def _thinking_off_prompts(caller: Caller) -> list[list[int]]:
    """The problems as the chat template has them with thinking off, or none if that does not close thinking."""
    vocabulary, fmt = caller.backend.vocabulary, caller.markers.format
    switches = {name: False for name in THINKING_SWITCHES if re.search(rf"\b{name}\b", vocabulary.template)}
    arguments = caller.settings.template_args | switches
    prompts = [prompt_ids(vocabulary, problem.messages, arguments, problem.tools) for problem in caller.problems]
    return prompts if all(prompt_state(fmt, vocabulary, vocabulary.decode(ids)) == "closed" for ids in prompts) else []


def _second_drafts(caller: Caller, drafts: Sequence[CoptTrace]) -> dict[int, Attempt]:
    # The cap becomes the budget, so that a draft that reaches it ends there and is not thought about.
    budget = min(caller.budget, caller.config.draft_max_new_tokens or caller.budget)
    options = NEVER_THINK | {"ensure_answer": False, "max_new_tokens": budget}
    rows = [row for row, draft in enumerate(drafts) if _finished(draft)]
    return _ungated(caller, options | ({} if _samples(caller) else SECOND_DRAFT_SAMPLING), rows, draw=1)


def _samples(caller: Caller) -> bool:
    return bool(caller.backend.sampling(caller.settings.generation)["do_sample"])


def _ungated(caller: Caller, options: Mapping[str, Any], rows: Sequence[int], draw: int) -> dict[int, Attempt]:
    """Drafts that nothing can reject, and that are therefore shown from their first token."""
    replies = caller.generate(options, [caller.prompts[row] for row in rows], draw)
    return {row: Attempt(trace, line.whole("draft")) for row, (trace, line) in zip(rows, replies, strict=True)}


def _whole(replies: Sequence[tuple[CoptTrace, Timeline]]) -> list[Attempt]:
    return [Attempt(trace, timeline.whole()) for trace, timeline in replies]


def _then(draft: Attempt, thought: Attempt) -> Attempt:
    """The reply that rejects `draft` if it can, removes it, and thinks as `thought` did."""
    if draft.trace.stood:
        return draft
    raw_ids = draft.trace.raw_ids + thought.trace.raw_ids
    later = ("thinking", "answer", "thinking_end", "finish_reason", "thinking_tokens", "answer_tokens")
    trace = replace(
        draft.trace,
        readiness=thought.trace.readiness,
        confirmations=thought.trace.confirmations,
        side_tokens=draft.trace.side_tokens + thought.trace.side_tokens,
        raw_ids=raw_ids,
        total_tokens=len(raw_ids),
        **{name: getattr(thought.trace, name) for name in later},
    )
    return Attempt(trace, draft.cost.then(thought.cost))


def _row(caller: Caller, row: int, trace: CoptTrace, timeline: Timeline) -> Record:
    """A row that has only its draft."""
    problem, stored = caller.problems[row], trace.to_dict()
    ungated = asdict(timeline.until(trace.draft_steps, shown="draft"))
    cost = replace(timeline.until(trace.draft_steps, judged=True), first_token_seconds=timeline.verdict)
    draft = _fields(trace.draft, _finished(trace), cost)
    return {
        "index": problem.index,
        "messages": problem.messages,
        **({"tools": problem.tools} if problem.tools else {}),
        "answer": problem.answer,
        **{name: stored[name] for name in ("gate", "scores", "kappa_a", "draft_logprob", "verdict")},
        **{name: stored[name] for name in ("draft_tokens", "running_scores")},
        "skip_tokens": timeline.starts.get("draft", 0),
        **dict(zip(SIDE_TOKENS, _side_tokens(caller, row, trace), strict=True)),
        "always_accepted": trace.stood,
        "drafts_agree": None,
        "attempts": {"draft": draft | {"ungated": {name: ungated[name] for name in WAITS}}},
    }


def _side_tokens(caller: Caller, row: int, draft: CoptTrace) -> tuple[int, int]:
    """Those of the draft's self-check, and those with which `confirm` checked its result."""
    if confirm_in_force(caller.config) is None:
        return draft.side_tokens, 0
    if "self_check" not in draft.scores:
        return 0, draft.side_tokens
    words = {name: getattr(caller.config, name) for name in SELF_CHECK_OPTIONS}
    check = caller.row(row, {"gate": "self_check", **words}).prompt.self_check
    own = min(draft.side_tokens, len(check.tokens) if check else 0)
    return own, draft.side_tokens - own


def _implied(key: str, attempts: Mapping[str, Attempt]) -> bool:
    """Thinking after a draft is stored only where it differs from thinking alone."""
    alone = key.removesuffix(" after draft").removesuffix(" confirming")
    return alone != key and attempts[alone] == attempts[key]


def _stored(attempt: Attempt) -> dict[str, Any]:
    trace = attempt.trace
    return _fields(trace.answer, trace.completed, attempt.cost) | {"trace": trace.to_dict()}


def _fields(text: str, completed: bool, cost: Cost) -> dict[str, Any]:
    return {"text": text, "correct": None, "completed": completed, **asdict(cost)}
