"""Hand the returned tokens to a streamer, column by column, as soon as they are final."""

from typing import Any

import torch

from hf_copt.core.rows.row import Row
from hf_copt.engine.decoding.stopping import Watch


class Stream:
    def __init__(self, streamer: Any, rows: list[Row], watch: Watch, pad: int) -> None:
        self._streamer, self._rows, self._watch, self._pad = streamer, rows, watch, pad
        self._sent = 0

    def flush(self) -> None:
        final = [self._watch.settled_length(row) for row in self._rows]
        waiting = [n for n, row in zip(final, self._rows, strict=True) if not row.done or n < len(row.transcript.ids)]
        while self._sent < min(waiting, default=max(final)):
            column = (row.transcript.ids[self._sent : self._sent + 1] or [self._pad] for row in self._rows)
            self._streamer.put(torch.tensor([token for (token,) in column]))
            self._sent += 1
