"""The decode loop: every model, cache and strategy goes through it, with and without refill."""

from collections.abc import Iterator
from typing import Protocol

from hf_copt.core.rows.row import Row
from hf_copt.engine.compat import to_device
from hf_copt.engine.decoding.batch import Batch, Prefilled
from hf_copt.engine.decoding.chooser import Chooser
from hf_copt.engine.decoding.scoring import score_due
from hf_copt.engine.decoding.stopping import StoppingChecks, Stream


class Waiting(Protocol):
    """The rows that have no slot yet."""

    def take(self, count: int) -> list[Row]:
        """The next `count` of them, or as many as there are."""

    def prefill(self, rows: list[Row], batch: Batch) -> Prefilled:
        """The state at the prompts' end, for `rows` that are about to join `batch`."""


def decode(
    batch: Batch, waiting: Waiting, choose: Chooser, checks: StoppingChecks, stream: Stream | None
) -> Iterator[Row]:
    """Yield each row once it is final, and return when none is running."""
    while True:
        with batch.runner.inference_mode():
            batch.start_hedges()
        choose.processors.advance()
        choices = choose(batch.rows, batch.logits)
        taken = [0 if row.done else row.advance(choice) for row, choice in zip(batch.rows, choices, strict=True)]
        tokens = to_device(taken, batch.mask.device)
        with batch.runner.inference_mode():
            batch.record(tokens, choose.allowed_logits)
        score_due(batch)
        batch.settle_hedges()
        checks.step()
        if stream is not None:
            stream.flush()
        yield from checks.final_rows()
        if (free := sum(row.done for row in batch.rows)) == len(batch.rows):
            return
        joining = waiting.take(free) if free and batch.refills else []
        with batch.runner.inference_mode():
            batch.feed(tokens, len(joining))
        if joining:
            start = waiting.prefill(joining, batch)
            with batch.runner.inference_mode():
                batch.admit(joining, start)
            del start
