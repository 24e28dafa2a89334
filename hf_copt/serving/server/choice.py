"""One choice of a reply: a job's row, as what vLLM's handlers expect of an engine and as fields of our own."""

from collections.abc import Iterator
from typing import Any

from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput

from hf_copt.common.text_stream import TextStream
from hf_copt.core.formats.detection import prompt_state
from hf_copt.core.formats.vocabulary import PARTIAL_CHARACTER
from hf_copt.core.trace import COMPLETED
from hf_copt.serving.job import Job
from hf_copt.serving.server.parsing import THOUGHT_END

_TEXTS = ("format_version", "draft", "thinking", "answer", "result", "raw_ids")
_VERDICT = ("accepted", "verdict", "gate", "score")


class Choice:
    """Its outputs have the transcript's tokens. Their text is the thinking, `THOUGHT_END`, and the answer.

    A thought or an answer loses its leading whitespace, unless the prompt has begun it.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.row = job, job.row
        row, vocabulary = job.row, job.row.rules.vocabulary
        self._draft, self._thinking = TextStream(vocabulary.tokenizer), TextStream(vocabulary.tokenizer, False)
        self._answer = TextStream(vocabulary.tokenizer, job.params.skip_special_tokens)
        self._continues_thought = False
        if row.draft is None and row.markers:
            state = prompt_state(row.markers.format, vocabulary, vocabulary.decode(job.prompt))
            self._continues_thought = state == "thinking"
            # Some tokenizers drop the space that starts a text.
            (self._thinking if self._continues_thought else self._answer).add(job.prompt[-1:], last=True)
        self._draft_read = self._thought_read = self._sent = 0  # tokens of the draft, the thinking and the transcript
        self._thought = self._thought_sent = ""
        self._drafted = self._judged = self._thought_over = self._answered = self._finished = False
        self._stopped_by: str | None = None

    def draft_deltas(self) -> Iterator[dict[str, Any]]:
        """What is new of the draft, and its verdict as soon as it has one."""
        draft = self.row.draft
        if draft is None or self._judged:
            return
        self._judged = draft.verdict is not None
        verdict = (draft.accepted, draft.verdict, self.row.rules.gates[0].name, draft.score)
        judged, tokens, self._draft_read = self._judged, draft.ids[self._draft_read :], len(draft.ids)
        text = self._draft.add(tokens, last=judged)
        if text := text if self._drafted else text.lstrip():
            self._drafted = True
            yield {"copt_draft": text}
        if judged:
            yield {"copt_verdict": dict(zip(_VERDICT, verdict, strict=True))}

    def deltas(self, by_token: bool = False) -> list[CompletionOutput]:
        """What is new in the transcript: any thinking, then the answer, at once or `by_token`."""
        if self._finished:
            return []
        transcript, self._finished = self.row.transcript, self.row.done
        start, stop = self._sent, len(transcript.ids)
        split = stop if transcript.answer_start is None else max(start, transcript.answer_start)
        self._sent, outputs = stop, []
        if (thought := self._new_thought()) or split > start:
            outputs.append(self.output(thought + THOUGHT_END, start, split))
        if by_token:
            outputs += [self.output(self._new_answer(at, at + 1), at, at + 1) for at in range(split, stop - 1)]
            split = max(split, stop - 1)
        if split < stop or self._finished:
            outputs.append(self.output(self._new_answer(split, stop, self._finished), split, stop, self._finished))
        return outputs

    def whole(self) -> CompletionOutput:
        return self.output("".join(delta.text for delta in self.deltas()), 0, self._sent, last=True)

    def output(self, text: str = "", start: int = 0, stop: int = 0, last: bool = False) -> CompletionOutput:
        row, params = self.row, self.job.params
        logprobs = None if params.logprobs is None else [self._logprobs(at) for at in range(start, stop)]
        output = CompletionOutput(row.index, text, row.transcript.ids[start:stop], None, logprobs)
        if last:
            stop_token = next((token for token in row.transcript.ids[-1:] if token in params.stop_token_ids), None)
            output.finish_reason = "stop" if row.finish_reason in COMPLETED else "length"
            output.stop_reason = self._stopped_by or stop_token
        return output

    def _new_thought(self) -> str:
        """Thinking is sent up to what may turn out to be a marker, and the rest follows once it has ended."""
        row, thinking = self.row, self.row.thinking
        if thinking is None or row.markers is None or self._thought_over:
            return ""
        fmt = row.markers.format
        markers = (fmt.close_marker, *fmt.tool_call_closers, *fmt.tool_call_openers)
        self._thought += self._thinking.add(thinking.ids[self._thought_read :], hold=markers)
        self._thought_read, self._thought_over = len(thinking.ids), row.phase != "thinking" or row.done
        text = thinking.text if self._thought_over else self._thought.strip()
        if self._continues_thought:
            text = self._thought[: -len(self._thought.lstrip())] + text
        sent, self._thought_sent = self._thought_sent, text
        return text[len(sent) :].replace(THOUGHT_END, PARTIAL_CHARACTER)

    def _new_answer(self, start: int, stop: int, last: bool = False) -> str:
        row, params = self.row, self.job.params
        if last and not params.include_stop_str_in_output:  # leave out the end token
            stop = (row.transcript.answer_start or 0) + len(row.transcript.answer_ids)
        text = self._answer.add(row.transcript.ids[start:stop], last, params.stop)
        if last and row.finish_reason == "stop":
            text = self._cut(text)
        if not self._answered and (row.draft or row.thinking):
            text = text.lstrip()
        self._answered |= bool(text)
        return text.replace(THOUGHT_END, PARTIAL_CHARACTER)

    def _cut(self, text: str) -> str:
        """`text` up to the stop string that its last token completes. Before `min_tokens` the row passes over any."""
        row, params = self.row, self.job.params
        before = len(text) - len(row.rules.vocabulary.piece(row.transcript.ids[-1]))
        found = ((text.find(stop, max(0, before - len(stop))), stop) for stop in params.stop)
        at, self._stopped_by = min(((at, stop) for at, stop in found if at >= 0), default=(len(text), None))
        return text[:at] + (self._stopped_by or "") if params.include_stop_str_in_output else text[:at]

    def _logprobs(self, at: int) -> dict[int, Any]:
        """As from `generate`, a token that was put in is certain."""
        token, source = self.row.transcript.ids[at], self.row.transcript.sources[at]
        piece = self.row.rules.vocabulary.piece(token)
        if source is None or (step := self.job.chosen_from.get(source)) is None:
            return {token: Logprob(0.0, 1, piece)}
        if (chosen := self.row.raw[source]) == token:
            return dict(step)
        # It is returned without its leading space.
        others = {other: entry for other, entry in step.items() if other not in (chosen, token)}
        return {token: Logprob(step[chosen].logprob, step[chosen].rank, piece), **others}

    def summary(self, with_ids: bool) -> dict[str, Any]:
        """The `copt` object: the trace without its texts."""
        trace = self.row.trace().to_dict()
        return {name: value for name, value in trace.items() if name not in _TEXTS or (with_ids and name == "raw_ids")}
