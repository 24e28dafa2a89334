"""From a model's options and a prompt to a row. Every back end starts here."""

import math
import warnings
from collections.abc import Sequence

from hf_copt.core.config import is_on
from hf_copt.core.formats.detection import choose_format, is_switched_off, only_thinks, prompt_state
from hf_copt.core.formats.markers import encode_markers
from hf_copt.core.formats.turns import (
    RESULT_CUE,
    SELF_CHECK_ANSWERS,
    SELF_CHECK_TEXT,
    EarlyExit,
    encode_early_exit,
    encode_result,
    encode_self_check,
)
from hf_copt.core.rows.row import Row
from hf_copt.core.rows.rules import Rules
from hf_copt.core.rows.state import Prompt


def make_row(index: int, prompt_ids: Sequence[int], rules: Rules, positions_left: int) -> Row:
    """The row for this prompt, which has no padding."""
    config, vocabulary = rules.config, rules.vocabulary
    prompt = vocabulary.decode(prompt_ids)
    replaced = {
        "skip_marker": config.end_of_thinking_text,
        "open_marker": config.restart_think_text,
        "close_marker": config.restart_end_think_text,
    }
    fmt = choose_format(config.thinking_format, replaced, vocabulary, rules.model_type, prompt)
    markers, check = encode_markers(fmt, vocabulary, prompt, rules.vocab_size), None
    if "self_check" in rules.needs:
        check = encode_self_check(fmt, vocabulary, config.self_check_text, config.self_check_answers)
        if check is None or max(*check.tokens, *check.named) >= rules.vocab_size:
            raise ValueError(
                f"This model's tokens cannot spell the self-check {config.self_check_text or SELF_CHECK_TEXT!r}, or "
                f"its answers {config.self_check_answers or SELF_CHECK_ANSWERS} start alike. Reword it with "
                "`self_check_text` and `self_check_answers`, or use gate='logprob'."
            )
    elif config.self_check_text or config.self_check_answers:
        raise ValueError(
            "`self_check_text` and `self_check_answers` have no effect on this gate. Pass gate='self_check' or 'mixed'."
        )
    if is_on(config.confirm) and encode_result(vocabulary, "0") is None:
        raise ValueError(f"This model's tokens cannot spell {RESULT_CUE!r}, which `confirm` needs. Pass confirm=False.")
    state = "thinking" if rules.role == "thought" else prompt_state(fmt, vocabulary, prompt)
    # Whoever names a format has said that the model is to think in it.
    if state == "fresh" and config.ensure_answer and config.thinking_format is None and is_switched_off(fmt, prompt):
        state = "closed"
    ordinary = rules.role == "ordinary"
    if ordinary and state in ("fresh", "open"):
        state = "thinking" if state == "open" else "underway"
    start = Prompt(prompt_ids, prompt, state, check, _early_exit(rules), _drafts(rules))
    return Row(index, rules, None if ordinary and fmt.phrases else markers, positions_left, start)


def _drafts(rules: Rules) -> bool:
    """A model that can only think drafts only if the call insists, or asks for the method exactly as published."""
    config = rules.config
    insists = config.draft or config.tau_a == math.inf or rules.role == "draft"
    return insists or not (config.ensure_answer and only_thinks(rules.vocabulary))


def _early_exit(rules: Rules) -> EarlyExit | None:
    config = rules.config
    if not (is_on(config.early_exit) or config.wrap_up):
        return None
    words = encode_early_exit(rules.vocabulary, config.early_exit_text)
    if words is None or max(*words.check.tokens, *words.check.named, *words.wrap_up) >= rules.vocab_size:
        raise ValueError(
            "This model's tokens cannot spell the words of `early_exit` and `wrap_up`, or its yes and no start alike. "
            "Reword them with early_exit_text={'question': ..., 'yes': ..., 'no': ..., 'wrap_up': ...}."
        )
    return words


def warn_of_endings(rows: Sequence[Row]) -> None:
    """Tell the caller, once for each, of what finished rows could not do."""
    if wanted := [row.draft.budget_wanted for row in rows if row.draft and row.draft.budget_wanted]:
        warnings.warn(
            f"A draft would have been rejected, but max_new_tokens={rows[0].rules.max_new_tokens} leaves no room to "
            f"think, so it is the answer. Pass max_new_tokens={max(wanted)} or more. A longer draft needs more.",
            stacklevel=2,
        )
    if any(row.finish_reason == "no_answer" and row.rejected and row.rules.config.ensure_answer for row in rows):
        warnings.warn(
            "After thinking, the logits processors allowed nothing but an end token, so a row is incomplete. Pass a "
            "grammar as `constraint_factory=lambda: ...`, so that the draft and the answer each get a fresh one.",
            stacklevel=2,
        )
