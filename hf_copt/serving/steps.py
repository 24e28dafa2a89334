"""A step: one ordinary vLLM request, and what it may ask of the worker extension.

Work is written as an iterator of steps, which is resumed when the last step is over. So the same code runs under the
server's event loop and the offline engine's plain loop.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict, cast

MARKS = "copt_step"  # the key in a request's `extra_args`


class Marks(TypedDict, total=False):
    """A request's orders to the worker. A *position* counts hidden tokens too; an *offset* is one in the request.

    Attributes:
        job: Under this name the worker keeps final hidden states, each by the position of the token that it predicts.
        keep, forget: Keep the states from this position on; drop those before that one.
        gap: `[offset, size]`: so many hidden tokens are left out there, and what follows keeps its positions.
        salts: `[offset, key]` pairs. Cache blocks that reach past the offset are shared only under the same key.
        span, tokens: Measure these tokens, which start at this position. The request returns a `Measures`.
        replay: The request's tokens from this offset on are the span's first. They are fed as soft embeddings.
        one_hot: Make each soft embedding from its token alone, so that the replay must repeat the decoding.
    """

    job: str
    keep: int
    forget: int
    gap: list[int]
    salts: list[tuple[int, str]]
    span: int
    tokens: list[int]
    replay: int
    one_hot: bool


class Measures(NamedTuple):
    """Means over a span. They leave the worker in place of the log-probabilities of the token ids 0, 1, 2 and 3."""

    kappa: float
    logprob: float
    entropy: float
    missing: float  # how many states or replayed tokens the worker lacked


@dataclass
class Step:
    """One request.

    Attributes:
        params: Arguments of `vllm.SamplingParams`.
        on_output: Takes each `RequestOutput`, which holds only new tokens, and says whether to go on.
        output: The latest one.
    """

    ids: list[int]
    params: dict[str, Any]
    marks: Marks | None = None
    on_output: Callable[[Any], bool] | None = None
    output: Any = None

    def take(self, output: Any) -> bool:
        """Whether more is wanted of the request. If not, and it has not finished, the caller aborts it."""
        if (reason := output.outputs[0].finish_reason) in ("abort", "error"):
            raise RuntimeError(f"vLLM ended one of CopT's requests early ({reason}). Its log has the cause.")
        self.output = output
        return (self.on_output is None or self.on_output(output)) and not output.finished

    def prompt(self, cache_salt: str | None = None) -> dict[str, Any]:
        from vllm.inputs import tokens_input

        return dict(tokens_input(self.ids, cache_salt=cache_salt))

    def sampling_params(self) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = {"detokenize": False, "output_kind": RequestOutputKind.DELTA, **self.params}
        if self.marks:
            params["extra_args"] = {**params.get("extra_args", {}), MARKS: self.marks}
        return SamplingParams(**params)


def one_token(ids: list[int], marks: Marks | None = None, **params: Any) -> Step:
    """A step that is run for what it computes, not for the token that it chooses."""
    return Step(ids, {"max_tokens": 1, "temperature": 0.0, **params}, marks)


def measuring(ids: list[int], marks: Marks) -> Step:
    return one_token(ids, marks, logprob_token_ids=list(range(len(Measures._fields))))


def logprobs_of(step: Step, tokens: Any) -> list[float]:
    """What a finished `one_token` step reports for the `tokens` that it named in `logprob_token_ids`."""
    found = step.output.outputs[0].logprobs[0]
    return [found[token].logprob for token in tokens]


def measures_of(step: Step) -> Measures:
    measures = Measures(*logprobs_of(step, range(len(Measures._fields))))
    if measures.missing:
        raise RuntimeError(
            "hf-copt's worker extension could not measure a span: its states were lost, or this model runner does not "
            "call it. Use gate='logprob', 'entropy', 'self_check' or 'mixed' without the extension."
        )
    return measures


def marks_of(params: Any) -> Marks:
    """The marks in a request's `SamplingParams`, or none. The server lets no client set them."""
    marks = (getattr(params, "extra_args", None) or {}).get(MARKS)
    return cast(Marks, marks) if isinstance(marks, dict) else {}
