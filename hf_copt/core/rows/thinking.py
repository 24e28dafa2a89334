"""A row's thinking, from the open marker until it is closed, by the model or by force."""

from collections.abc import Sequence

from hf_copt.core.formats.markers import Markers
from hf_copt.core.rows.chunks import Chunks
from hf_copt.core.rows.state import Progress
from hf_copt.core.trace import FinishReason, ThinkingEnd


class Thinking:
    """Opens thinking in `row`, and takes tokens until it has an `end`. The row is then in its answer.

    Attributes:
        ids: The chosen tokens, without a close marker.
        math_ending: Why the row ends, in math mode, once its forced tokens have been fed.
    """

    def __init__(self, row: Progress, markers: Markers, chunks: Chunks, draft_length: int) -> None:
        self._row, self._markers, self._chunks, self._config = row, markers, chunks, row.rules.config
        self._reserve = len(markers.closing) + row.rules.answer_reserve(draft_length, row.budget)
        self._text: str | None = None
        self.end: ThinkingEnd | None = None
        self.math = self._config.task_type == "math"
        self.math_ending: FinishReason | None = None
        row.enter("thinking")
        row.calling_tool = False
        self.ids = row.text
        row.forced += markers.open
        self._return(markers.thinking_lead)

    @property
    def text(self) -> str:
        return (self._row.rules.vocabulary.decode(self.ids) if self._text is None else self._text).strip()

    def intercept(self, token: int) -> int:
        """Close thinking first if `token` must not appear inside it. Returns the token to go on with."""
        row, markers = self._row, self._markers
        if self.math:
            if markers.close == [token] and row.rules.end_ids:
                self._return(markers.close)
                self._leave("model")
                return row.rules.end_ids[0]
        elif self._config.ensure_answer:
            if token in markers.tool_openers:
                self._force_close("tool_call")
                if not row.rules.constrained:  # or else the constraint decides how the answer starts
                    row.forced.append(token)
                    row.calling_tool = True
                    row.add_answer([token])
            elif token in row.end_ids - markers.tool_ends:
                self._force_close("end_token")
        return token

    def take(self, token: int) -> None:
        row, fmt = self._row, self._markers.format
        if token in row.end_ids:
            row.append(token, marker=True)
            if token not in self._markers.tool_ends:
                self.close("end_token")
            row.transcript.add_end(token)
            row.finish("eos")
            return
        closer = row.rules.vocabulary.completed((fmt.close_marker, *fmt.tool_call_closers), self.ids, token)
        row.append(token, marker=closer is not None)
        self.ids.append(token)
        self._return([token])
        self._chunks.count()
        if closer is not None:
            self._closed_by_model(closer)
        elif row.in_loop():
            self._force_close("loop")

    def check_length(self) -> None:
        cap, row = self._config.max_thinking_tokens, self._row
        if cap is not None and len(self.ids) >= cap:
            self._force_close("max_thinking_tokens")
        elif self._config.ensure_answer and not self.math and row.spent + self._reserve >= row.budget:
            self._force_close("budget")

    def cut_off(self) -> None:
        """The budget ends inside thinking. Math mode in the `plain` format has still to return that thinking."""
        if self.math and self._markers.format.phrases:
            self._leave("budget")

    def close(self, why: ThinkingEnd) -> list[int]:
        """Complete the closing sequence in the transcript, and return the tokens that this took."""
        markers, close = self._markers, self._markers.close
        written = next((n for n in range(len(close) - 1, 0, -1) if self.ids[-n:] == close[:n]), 0)
        del self.ids[len(self.ids) - written :]
        rest = ([] if written else markers.before_close) + close[written:] + ([] if self.math else markers.after_close)
        self._return(rest)
        self._leave(why)
        return rest

    def _closed_by_model(self, closer: str) -> None:
        row, markers, vocabulary = self._row, self._markers, self._row.rules.vocabulary
        # The token that completes a marker may hold the start of the answer too.
        self._text, _, spill = vocabulary.decode(self.ids).rpartition(closer)
        del self.ids[max(0, len(self.ids) - len(vocabulary.encode(closer) or ())) :]
        row.calling_tool = closer != markers.format.close_marker
        self._leave("tool_call" if row.calling_tool else "model")
        if row.calling_tool:
            return
        if self.math:
            self._force_end("eos")
        elif row.rules.constrained:
            row.forced += markers.after_close
            self._return(markers.after_close)
        elif spill.strip() and markers.format.phrases:
            row.add_answer(vocabulary.encode(spill) or ())

    def _force_close(self, why: ThinkingEnd) -> None:
        self._row.forced += self.close(why)
        if self.math:
            self._force_end("repeated_block" if why == "loop" else "token_limit")

    def _force_end(self, reason: FinishReason) -> None:
        if self._row.rules.end_ids:
            self._row.forced.append(self._row.rules.end_ids[0])
            self.math_ending = reason
        else:
            self._row.finish(reason)

    def _leave(self, why: ThinkingEnd) -> None:
        self.end = why
        self._row.enter("answer")
        for token in self.ids if self.math and self._markers.format.phrases else ():
            self._row.transcript.add_answer(token)

    def _return(self, tokens: Sequence[int]) -> None:
        self._row.spent += len(tokens)
        if not self._markers.format.phrases:
            self._row.transcript.add(tokens)
