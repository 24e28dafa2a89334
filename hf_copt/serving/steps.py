"""Work as ordinary vLLM requests, with no I/O, so that the server's event loop and the offline engine both drive it."""

import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple, TypedDict, cast

MARKS = "copt_step"  # the key in `extra_args` that marks a request as one with `WorkerArgs`

Logprobs = Mapping[int, Any]  # a step's `vllm.Logprob` objects, by token


class WorkerArgs(TypedDict, total=False):
    """What a request asks of the worker. A *position* counts hidden tokens too; an *offset* is one in the request.

    Attributes:
        job: Under this name the worker keeps final hidden states, each by the position of the token that it predicts.
        keep, until, forget: Keep the states from the first position to before the second; drop those before the third.
        gap: `[offset, size]`: so many hidden tokens are left out there, and what follows keeps its positions.
        salts: `[offset, key]` pairs. Cache blocks that reach past the offset are shared only under the same key.
        span, tokens: Measure these tokens, which start at this position. The request returns a `Measures`.
        replay: The request's tokens from this offset on are the span's first. They are fed as soft embeddings.
        one_hot: Make each soft embedding from its token alone, so that the replay must repeat the decoding.
    """

    job: str
    keep: int
    until: int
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


@dataclass(eq=False)
class Subrequest:
    """One request to the engine.

    Attributes:
        params: Arguments of `vllm.SamplingParams`.
        tokens: Those that have come and are not used yet, each with its `vllm.Logprob`s if any were asked for.
        cached_tokens: How many of `ids` were in the prefix cache, once it has answered.
        newly_cached_tokens: How many more of them it has put there.
    """

    ids: list[int]
    params: dict[str, Any]
    worker_args: WorkerArgs = field(default_factory=WorkerArgs)
    tokens: deque[tuple[int, Logprobs]] = field(default_factory=deque)
    cached_tokens: int | None = None
    newly_cached_tokens: int = 0
    finished: bool = False

    def take(self, output: Any) -> None:
        """Keep what a `RequestOutput` brings, which is only what is new."""
        new = output.outputs[0]
        if new.finish_reason in ("abort", "error"):
            raise RuntimeError(f"vLLM ended a request of CopT's early ({new.finish_reason}). Its log has the cause.")
        self.tokens += zip(new.token_ids, new.logprobs or repeat({}), strict=False)
        self.cached_tokens, self.finished = output.num_cached_tokens or 0, output.finished
        self.newly_cached_tokens = output.num_cache_creation_tokens or 0

    def prompt(self, cache_salt: str | None = None) -> dict[str, Any]:
        from vllm.inputs import tokens_input

        return dict(tokens_input(self.ids, cache_salt=cache_salt))

    def sampling_params(self) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = {"detokenize": False, "output_kind": RequestOutputKind.DELTA, **self.params}
        if self.worker_args.keys() - {"job"}:
            params["extra_args"] = {**params.get("extra_args", {}), MARKS: self.worker_args}
        return SamplingParams(**params)


class Work:
    """A driver sends the subrequests that `poll` lists, and aborts those that it lists no more.

    It gives each output to its subrequest's `take`, and then polls again, until the list is empty.

    Attributes:
        name: Under this the worker extension holds its states, until `copt_free`.
    """

    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        self._steps: Iterator[Subrequest] | None = None
        self._awaited: Subrequest | None = None

    @property
    def states(self) -> int:
        """The most hidden states that the worker may hold for it from now on. At 0, its `name` can be freed."""
        raise NotImplementedError

    @property
    def paused(self) -> bool:
        """Whether outputs must wait for now. Its request runs on."""
        return False

    def steps(self) -> Iterator[Subrequest]:
        """Yields the subrequest that it waits for, and is resumed once that has a token or has finished."""
        raise NotImplementedError

    def poll(self, spare: bool = False) -> list[Subrequest]:
        """Use the outputs that have come, and list what should run now. `spare` says that the engine has room."""
        if self._steps is None:
            self._steps = self.steps()
            self._awaited = next(self._steps, None)
        while self._awaited and (self._awaited.tokens or self._awaited.finished) and not self.paused:
            self._awaited = next(self._steps, None)
        return [self._awaited] if self._awaited and not self._awaited.finished else []


def one_token(ids: list[int], worker_args: WorkerArgs | None = None, **params: Any) -> Subrequest:
    """A subrequest that is run for what it computes, not for the token that it chooses."""
    return Subrequest(ids, {"max_tokens": 1, "temperature": 0.0, **params}, worker_args or {})


def measuring(ids: list[int], worker_args: WorkerArgs) -> Subrequest:
    return one_token(ids, worker_args, logprob_token_ids=list(range(len(Measures._fields))))


def logprobs_of(request: Subrequest, tokens: Any) -> list[float]:
    """What a finished `one_token` request reports for the `tokens` that it named in `logprob_token_ids`."""
    _, found = request.tokens[0]
    return [found[token].logprob for token in tokens]


def measures_of(request: Subrequest) -> Measures:
    measures = Measures(*logprobs_of(request, range(len(Measures._fields))))
    if measures.missing:
        raise RuntimeError(
            "hf-copt's worker extension could not measure a span: its states were lost, or this model runner does not "
            "call it. Use gate='logprob', 'entropy', 'self_check' or 'mixed' without the extension."
        )
    return measures


def worker_args_of(params: Any) -> WorkerArgs:
    """Those in a request's `SamplingParams`, or none. The server lets no client set them."""
    found = (getattr(params, "extra_args", None) or {}).get(MARKS)
    return cast(WorkerArgs, found) if isinstance(found, dict) else {}
