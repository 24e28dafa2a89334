"""The decode loop. It is the only one: every model, cache, strategy and host goes through it."""

import torch

from hf_copt.engine.decoding.batch import Batch
from hf_copt.engine.decoding.chooser import Chooser
from hf_copt.engine.decoding.replay import score_due
from hf_copt.engine.decoding.stopping import Watch
from hf_copt.engine.decoding.stream import Stream


def decode(batch: Batch, choose: Chooser, watch: Watch, stream: Stream | None) -> None:
    """Run until every row has finished. The results are in the rows."""
    while True:
        choices = choose(batch.rows, batch.logits)
        taken = [0 if row.done else row.advance(choice) for row, choice in zip(batch.rows, choices, strict=True)]
        tokens = torch.tensor(taken).to(batch.mask.device, non_blocking=True)
        with batch.runner.bookkeeping_off():
            batch.record(tokens)
            score_due(batch)
        watch.step()
        if stream is not None:
            stream.flush()
        if all(row.done for row in batch.rows):
            return
        choose.processors.advance()
        with batch.runner.bookkeeping_off():
            batch.feed(tokens)
