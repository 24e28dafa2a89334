"""The decode loop. It is the only one: every model, cache, strategy and host goes through it."""

from hf_copt.engine.compat import to_device
from hf_copt.engine.decoding.batch import Batch
from hf_copt.engine.decoding.chooser import Chooser
from hf_copt.engine.decoding.scoring import score_due
from hf_copt.engine.decoding.stopping import StoppingChecks, Stream


def decode(batch: Batch, choose: Chooser, checks: StoppingChecks, stream: Stream | None) -> None:
    """Run until every row has finished. The results are in the rows."""
    while True:
        choices = choose(batch.rows, batch.logits)
        taken = [0 if row.done else row.advance(choice) for row, choice in zip(batch.rows, choices, strict=True)]
        tokens = to_device(taken, batch.mask.device)
        with batch.runner.inference_mode():
            batch.record(tokens)
        score_due(batch)
        checks.step()
        if stream is not None:
            stream.flush()
        if all(row.done for row in batch.rows):
            return
        choose.processors.advance()
        with batch.runner.inference_mode():
            batch.feed(tokens)
