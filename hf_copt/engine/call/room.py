"""How many positions a call's rows have, and how many they may need."""

from collections.abc import Sequence

from hf_copt.core.config import is_on
from hf_copt.core.formats.turns import RESULT_CUE
from hf_copt.core.rows.row import Row
from hf_copt.core.short_result import MAX_RESULT_CHARACTERS
from hf_copt.engine.cache.build import stock_layers
from hf_copt.engine.cache.kinds import layer_kind
from hf_copt.engine.call.request import Request
from hf_copt.engine.call.support import position_limit
from hf_copt.engine.model.runner import ModelRunner


def usable_positions(request: Request, runner: ModelRunner) -> int:
    """The model's positions, or only those of its short rotation if the prompt could not be encoded again."""
    limit, short = position_limit(request.model), runner.short_limit
    if short is None or request.has_document or int(request.mask.sum(1).max()) > short:
        return limit
    recurrent = any(layer_kind(layer) == "recurrent" for layer in stock_layers(request.model))
    only_tokens = not (request.extra_inputs or runner.adapters.activated) and request.ids.shape == request.mask.shape
    return limit if only_tokens and not recurrent else short


def budget_within(max_length: int, length: int) -> int:
    """The `max_new_tokens` that `max_length` leaves a prompt of this `length`."""
    if length >= max_length:
        raise ValueError(f"A prompt has {length} tokens, and `max_length` is {max_length}. Set `max_new_tokens`.")
    return int(max_length) - length


def positions_left(length: int, limit: int) -> int:
    if length >= limit:
        raise ValueError(
            f"A prompt has {length} tokens, and the model has only {limit} positions. Shorten it, or mark its "
            "long text with `document=` or `document_span=` to have that read in windows."
        )
    return limit - length


def most_steps(rows: Sequence[Row]) -> int:
    """The most tokens that one of these rows may feed."""
    returned = max(min(row.rules.max_new_tokens, row.positions_left) for row in rows)
    charges_draft = not rows[0].rules.config.ensure_answer
    return returned + (_longest_skip(rows) if charges_draft else hidden_tokens(rows, literal=False))


def hidden_tokens(rows: Sequence[Row], literal: bool) -> int:
    """The most that a draft and a side pass add to a raw stream. Unless `literal`, the budget bounds the draft."""
    cap, budget = rows[0].rules.config.draft_max_new_tokens, max(row.rules.max_new_tokens for row in rows)
    draft = (cap or budget) if literal else min(cap or budget, budget, max(row.positions_left for row in rows))
    check = max(len(row.prompt.self_check.tokens) if row.prompt.self_check else 0 for row in rows)
    early_exit = len(words.check.tokens) if (words := rows[0].prompt.early_exit) else 0
    # No token is shorter than a character.
    result = len(RESULT_CUE) + MAX_RESULT_CHARACTERS if is_on(rows[0].rules.config.confirm) else 0
    return early_exit + (_longest_skip(rows) + draft + 1 + max(check, result) if any(row.draft for row in rows) else 0)


def _longest_skip(rows: Sequence[Row]) -> int:
    markers = (row.markers for row in rows if row.draft and row.markers)
    return max((max(len(m.skip), len(m.tool_skip)) + len(m.after_close) for m in markers), default=0)
