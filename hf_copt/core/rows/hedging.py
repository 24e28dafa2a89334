"""A hedge is a second row that thinks beside a draft, so that a rejection need not be waited for.

When `hedge_due`, a back end may run the row that `fork` returns like any other, on the prompt alone. Once `catch_up`
succeeds, the first row has made the hedge's moves, and goes on from the hedge's context.
"""

from hf_copt.core.config import is_on
from hf_copt.core.gates import SpanScores
from hf_copt.core.rows.row import Row


def hedge_due(row: Row) -> bool:
    after = row.rules.config.hedge
    if row.state.forked or not is_on(after) or row.rules.role == "draft" or not row.may_be_rejected:
        return False
    return type(after) is not int or len(row.text) >= after


def fork(row: Row) -> Row:
    """The row that thinks as this one would after a rejection. It is finished as soon as it cannot be needed."""
    row.state.forked = True
    row.hedge = Row(row.index, row.rules, row.markers, row.state.positions_left, row.prompt, is_hedge=True)
    return row.hedge


def must_wait(hedge: Row, row: Row) -> bool:
    """Whether a hedge that runs at its own pace must let the draft catch up, lest it pass a question of `confirm`."""
    return is_on(row.rules.config.confirm) and len(hedge.raw) >= len(row.raw)


def catch_up(row: Row) -> bool:
    """If the draft has just been rejected, make the moves of the hedge, finish that, and say so.

    A hedge cannot know the answer's reserve, which follows the draft's length. If the right one would have changed its
    thought, it is dropped and the row thinks for itself.
    """
    hedge, own = row.hedge, row.thinking
    if hedge is None or own is None or (other := hedge.thinking) is None:
        return False
    differs = other.reserve != own.reserve and other.came_near(max(other.reserve, own.reserve))
    if not hedge.raw or hedge.finish_reason == "token_limit" or differs:
        row.drop_hedge()
        return False
    row.hedge = None
    hedge.state.finish("cancelled")
    for move in hedge.moves:
        if row.done:
            break
        if isinstance(move, SpanScores):
            row.resolve(move)
        else:
            row.advance(move)
    row.state.hedged_tokens = len(row.raw) - row.draft_steps
    return True
