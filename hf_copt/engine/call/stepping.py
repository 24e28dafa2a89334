"""Choose how a call's steps are run."""

from collections.abc import Callable
from functools import partial

from hf_copt.core.rows.ngrams import NgramProposer
from hf_copt.core.validation import whole_number
from hf_copt.engine.cache.build import DecodeCache
from hf_copt.engine.call.request import Request
from hf_copt.engine.call.support import lookup_obstacle
from hf_copt.engine.model.runner import ModelRunner
from hf_copt.engine.steps.lookup import LookupStepper
from hf_copt.engine.steps.plain import Stepper
from hf_copt.engine.steps.static import StaticStepper

DEFAULT_LONGEST_MATCH = 3
MAX_LONGEST_MATCH = 32


def stepper_factory(
    request: Request, runner: ModelRunner, steps: int, longest_span: int
) -> Callable[[DecodeCache], Stepper]:
    """For `request`'s rows, at most `steps` steps, and replays of at most `longest_span` tokens, or 0 for none."""
    settings = request.generation_config
    if settings.prompt_lookup_num_tokens is not None:
        return _lookup(request, runner)
    if request.static_steps:
        return partial(StaticStepper, runner, steps=steps, longest_span=longest_span, settings=settings)
    return partial(Stepper, runner)


def _lookup(request: Request, runner: ModelRunner) -> Callable[[DecodeCache], Stepper]:
    settings = request.generation_config
    count = whole_number("prompt_lookup_num_tokens", settings.prompt_lookup_num_tokens, 1)
    given = settings.max_matching_ngram_size
    longest = whole_number("max_matching_ngram_size", DEFAULT_LONGEST_MATCH if given is None else given, 1)
    if longest > MAX_LONGEST_MATCH:
        raise ValueError(f"`max_matching_ngram_size` must be at most {MAX_LONGEST_MATCH}, but is {longest}.")
    if obstacle := lookup_obstacle(request.model, len(request.ids), request.static_steps):
        raise ValueError(f"`prompt_lookup_num_tokens` {obstacle}")
    return partial(LookupStepper, runner, proposer=NgramProposer(request.prompts[0], longest), count=count)
