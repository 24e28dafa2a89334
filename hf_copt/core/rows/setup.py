"""From a model's options and a prompt to a row. Every back end starts here."""

import warnings
from collections.abc import Sequence
from typing import Any

from hf_copt.core.config import CoptConfig, resolve_config
from hf_copt.core.formats.detection import choose_format, prompt_state
from hf_copt.core.formats.families import PLAIN
from hf_copt.core.formats.format import ThinkingFormat
from hf_copt.core.formats.markers import encode_markers
from hf_copt.core.formats.turns import SELF_CHECK_ANSWERS, SELF_CHECK_TEXT, encode_self_check
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.presets import known_preset
from hf_copt.core.rows.row import Row
from hf_copt.core.rows.rules import Rules

_noticed: set[str] = set()


def config_for(
    model_name: str, vocabulary: Vocabulary, places: Sequence[Any], stored: Sequence[Any] = (), advise: bool = True
) -> CoptConfig:
    """The options in force for a model, as `resolve_config` merges them, with `preset="auto"` worked out.

    If that has to guess, and `advise`, it warns once for each model.
    """
    given = resolve_config(*places, stored=stored).to_dict()

    def auto() -> dict[str, Any]:
        if known := known_preset(model_name):
            return known
        gate = "mixed" if can_self_check(vocabulary, CoptConfig(**given)) else "logprob"
        if advise and not {"gate", "tau_a"} & given.keys() and model_name not in _noticed:
            _noticed.add(model_name)
            warnings.warn(
                f"preset='auto' has no calibration for {model_name or 'this model'}, so it uses gate={gate!r} with "
                "its default threshold. `hf-copt calibrate` finds the gate and the threshold for your prompts.",
                stacklevel=2,
            )
        return {"gate": gate}

    return resolve_config(given, auto=auto)


def can_self_check(vocabulary: Vocabulary, config: CoptConfig) -> bool:
    """Whether the tokenizer can spell the self-check's question and tell its answers apart."""
    unmarked = ThinkingFormat.from_dict(vars(PLAIN) | {"skip_marker": config.self_check_text or SELF_CHECK_TEXT})
    return encode_self_check(unmarked, vocabulary, config.self_check_text, config.self_check_answers) is not None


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
        if check is None or max(*check.question, *check.yes, *check.no) >= rules.vocab_size:
            raise ValueError(
                f"This model's tokens cannot spell the self-check {config.self_check_text or SELF_CHECK_TEXT!r}, or "
                f"its answers {config.self_check_answers or SELF_CHECK_ANSWERS} start alike. Reword it with "
                "`self_check_text` and `self_check_answers`, or use gate='logprob'."
            )
    elif config.self_check_text or config.self_check_answers:
        raise ValueError(
            "`self_check_text` and `self_check_answers` have no effect on this gate. Pass gate='self_check' or 'mixed'."
        )
    return Row(index, rules, markers, positions_left, prompt_state(fmt, vocabulary, prompt), check)


def warn_of_endings(rows: Sequence[Row]) -> None:
    """Tell the caller, once for each, of what finished rows could not do."""
    if wanted := [row.draft.budget_wanted for row in rows if row.draft and row.draft.budget_wanted]:
        warnings.warn(
            f"A draft would have been rejected, but max_new_tokens={rows[0].rules.max_new_tokens} leaves no room to "
            f"think, so it stands. Pass max_new_tokens={max(wanted)} or more.",
            stacklevel=2,
        )
    if any(row.finish_reason == "no_answer" and row.rejected and row.rules.config.ensure_answer for row in rows):
        warnings.warn(
            "After thinking, the logits processors allowed nothing but an end token, so a row is incomplete. Pass a "
            "grammar as `constraint_factory=lambda: ...`, so that the draft and the answer each get a fresh one.",
            stacklevel=2,
        )
