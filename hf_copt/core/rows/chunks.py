"""The chunks after a rejection, whose scores show or hide the draft."""

from hf_copt.core.events import ChunkEvent
from hf_copt.core.rows.state import Progress, Replay

CHUNKS_PER_DRAFT = 4


class Chunks:
    """Counts chosen tokens from `start` on, and asks for a replay whenever a chunk is full."""

    def __init__(self, row: Progress) -> None:
        self._row = row
        self.size = self._length = 0
        self.scores: list[float | None] = []
        self.visibility: list[bool] = []

    def start(self, draft_length: int) -> None:
        self.size = max(1, draft_length // CHUNKS_PER_DRAFT)

    def restart(self) -> None:
        """The next chunk follows the last token of the raw stream. One that was under way is dropped."""
        if self.size:
            self._row.anchor, self._length = len(self._row.raw) - 1, 0

    def count(self) -> None:
        self._length += 1
        if self._length != self.size:
            return
        if self._row.anchor is None:
            self.resolve(None)
        else:
            self._row.due = Replay(self._row.anchor, self.size)

    def resolve(self, kappa: float | None) -> None:
        row = self._row
        if kappa is not None:
            row.visible = kappa < row.rules.config.tau_r
        self.scores.append(kappa)
        self.visibility.append(row.visible)
        self.restart()
        row.emit(ChunkEvent(row.index, kappa, row.visible))
