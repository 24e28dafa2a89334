"""The two `custom_generate` strategies: from a call's arguments to its result."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from hf_copt.core.config import CoptConfig
from hf_copt.core.events import TraceEvent
from hf_copt.core.formats.detection import choose_format, prompt_state
from hf_copt.core.formats.markers import Markers, encode_markers
from hf_copt.core.rows.row import Row
from hf_copt.core.rows.rules import Rules
from hf_copt.core.trace import Window
from hf_copt.core.validation import one_of
from hf_copt.engine.cache.build import layer_factory
from hf_copt.engine.call.output import CoptOutput
from hf_copt.engine.call.request import Request, read_request
from hf_copt.engine.call.support import position_limit
from hf_copt.engine.decoding.batch import Batch
from hf_copt.engine.decoding.chooser import Chooser
from hf_copt.engine.decoding.loop import decode
from hf_copt.engine.decoding.processors import Constraints, Processors
from hf_copt.engine.decoding.sampler import Sampler, split_warpers
from hf_copt.engine.decoding.stopping import Watch, is_guard
from hf_copt.engine.decoding.stream import Stream
from hf_copt.engine.model.runner import Runner
from hf_copt.engine.model.static_steps import FixedSteps
from hf_copt.engine.prefill.document import lay_out
from hf_copt.engine.prefill.parallel_comp import check_windows, prefill_windows
from hf_copt.engine.prefill.prompt import prefill

# The positional parameters of `generate`, which reach a recipe as they are when it replaces a model's `generate`.
_POSITIONAL = (
    *("inputs", "generation_config", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"),
    *("synced_gpus", "assistant_model", "streamer"),
)


def copt(*args: Any, model: Any, **kwargs: Any) -> Tensor | CoptOutput:
    """Draft, score, and think if need be. It takes the arguments of `generate`, and a document's too."""
    return _generate(model, args, kwargs, copt=True)


def parallel_comp(*args: Any, model: Any, **kwargs: Any) -> Tensor | CoptOutput:
    """Ordinary decoding over the best windows of a document. It takes the arguments of `generate`."""
    return _generate(model, args, kwargs, copt=False)


def recipe(*args: Any, model: Any, strategy: str = "copt", **kwargs: Any) -> Any:
    """The entry of a Hub recipe, which may stand in for a model's whole `generate`."""
    asked = kwargs.get("custom_generate")
    if asked is not None and asked not in STRATEGIES:
        return GenerationMixin.generate(model, *args, **kwargs)
    one_of("strategy", strategy, STRATEGIES)
    return STRATEGIES[asked or strategy](*args, model=model, **kwargs)


STRATEGIES = {"copt": copt, "parallel_comp": parallel_comp}


def _generate(model: Any, args: Sequence[Any], kwargs: dict[str, Any], copt: bool) -> Tensor | CoptOutput:
    arguments = dict(**dict(zip(_POSITIONAL[: len(args)], args, strict=True)), **kwargs)
    streamer = arguments.pop("streamer", None)
    try:
        with torch.no_grad():
            return _run(read_request(model, arguments, copt), streamer)
    finally:
        if streamer is not None:
            streamer.end()


def _run(request: Request, streamer: Any) -> Tensor | CoptOutput:
    model, settings, ids = request.model, request.generation_config, request.ids
    rules, runner, limit = _rules(request), Runner(model, request.synced, request.fixed_steps), position_limit(model)
    markers = _markers(request, rules)
    if runner.adapter_names and len(runner.adapter_names) != len(ids):
        raise ValueError(
            f"`adapter_names` has {len(runner.adapter_names)} names, but needs one for each of {len(ids)}."
        )

    layouts = None
    if request.has_document:
        check_windows(request, runner)
        layouts = lay_out(request, limit, request.max_new_tokens + _hidden_tokens(rules, markers, literal=True))
        room = [limit] * len(ids)  # the layout has made sure of it
        columns = max(len(x.prefix) + len(x.document) + len(x.question) for x in layouts)
    else:
        room, columns = _positions_left(request, limit), request.mask.shape[1]
    rows = [Row(index, rules, markers[index], room[index]) for index in range(len(ids))]
    pad = 0 if settings._pad_token_tensor is None else int(settings._pad_token_tensor)
    choose, watch = _chooser(request, rules, rows, pad), Watch(request.criteria, rows, ids, pad)
    if streamer is not None:
        streamer.put(ids.cpu())

    hidden = min(_hidden_tokens(rules, markers, literal=False), max(room))
    uncharged = hidden if rules.config.ensure_answer else _longest_skip(markers)
    steps = min(request.max_new_tokens, max(room)) + uncharged
    make_layer = layer_factory(request.cache, request.cache_implementation, columns + steps)
    windows: list[list[Window]] = []
    if layouts is None:
        start = prefill(request, runner, make_layer)
    else:
        start, windows = prefill_windows(request, runner, layouts, make_layer)
    fixed = None
    if request.fixed_steps:
        fixed = FixedSteps(runner, start.cache, start.mask.shape[1] + steps, hidden, settings)
    batch = Batch(runner, rows, start, fixed)
    del start
    decode(batch, choose, watch, None if streamer is None else Stream(streamer, rows, watch, pad))
    runner.wait_for_peers()
    watch.report()
    _warn_of_limits(rows, limit)
    return _result(request, rows, pad, choose, windows)


def _rules(request: Request) -> Rules:
    end = request.generation_config._eos_token_tensor
    guards = list(filter(is_guard, request.criteria))
    return Rules(
        config=request.config or CoptConfig(),
        vocabulary=request.vocabulary,
        max_new_tokens=request.max_new_tokens,
        end_ids=[] if end is None else end.flatten().tolist(),
        stop_strings=request.stop_strings,
        constrained=request.allowed_tokens is not None or request.constraint_factory is not None,
        loops=(lambda tokens: any(guard._phase_loops(tokens) for guard in guards)) if guards else None,
        on_event=request.on_event,
    )


def _markers(request: Request, rules: Rules) -> list[Markers | None]:
    """Each row's markers, or `None` for a row that is to be decoded in the ordinary way."""
    if request.config is None:
        return [None] * len(request.ids)
    config, vocabulary = request.model.config.get_text_config(decoder=True), rules.vocabulary
    found: list[Markers | None] = []
    for ids, seen in zip(request.ids, request.ids_mask, strict=True):
        prompt = vocabulary.decode(ids[seen].tolist())
        fmt = choose_format(request.config, vocabulary, config.model_type, prompt)
        underway = prompt_state(fmt, vocabulary, prompt) == "underway"
        found.append(None if underway else encode_markers(fmt, vocabulary, prompt, config.vocab_size))
    if None in found:
        warnings.warn(
            "A prompt has closed thinking already, or ends part-way through the turn, so it is continued without "
            "CopT. To use CopT, end it at the start of the turn with thinking on (enable_thinking=True).",
            stacklevel=2,
        )
    return found


def _hidden_tokens(rules: Rules, markers: list[Markers | None], literal: bool) -> int:
    """The most that a rejected draft adds to a raw stream. Unless `literal`, the budget bounds the draft too."""
    cap, budget = rules.config.draft_max_new_tokens, rules.max_new_tokens
    draft = (cap or budget) if literal else min(cap or budget, budget)
    return _longest_skip(markers) + draft + 1 if any(markers) else 0


def _longest_skip(markers: list[Markers | None]) -> int:
    return max((max(len(m.skip), len(m.tool_skip)) + len(m.after_close) for m in markers if m), default=0)


def _positions_left(request: Request, limit: int) -> list[int]:
    lengths: list[int] = request.mask.sum(1).tolist()
    if max(lengths) >= limit:
        raise ValueError(
            f"A prompt has {max(lengths)} tokens, and the model has only {limit} positions. Shorten it, or mark its "
            "long text with `document=` or `document_span=` to have that read in windows."
        )
    return [limit - length for length in lengths]


def _chooser(request: Request, rules: Rules, rows: list[Row], pad: int) -> Chooser:
    settings = request.generation_config
    processors, warpers = split_warpers(request.processors)
    constraints = Constraints(
        request.ids, settings.num_return_sequences, request.allowed_tokens, request.constraint_factory
    )
    return Chooser(
        Processors(processors, rows, request.ids, request.ids_mask, pad),
        constraints if rules.constrained else None,
        Sampler(warpers, bool(settings.do_sample)),
        fallback=next(iter(rules.end_ids), None),
        size=len(rows),
        scores=[] if settings.return_dict_in_generate and settings.output_scores else None,
        logits=[] if settings.return_dict_in_generate and settings.output_logits else None,
    )


def _warn_of_limits(rows: list[Row], limit: int) -> None:
    if wanted := [row.draft.budget_wanted for row in rows if row.draft and row.draft.budget_wanted]:
        warnings.warn(
            f"A draft would have been rejected, but max_new_tokens={rows[0].rules.max_new_tokens} leaves no room to "
            f"think, so it stands. Pass max_new_tokens={max(wanted)} or more.",
            stacklevel=2,
        )
    if any(row.out_of_positions for row in rows):
        warnings.warn(
            f"The model's {limit} positions left a row less room than max_new_tokens. Shorten the prompt.", stacklevel=2
        )


def _result(
    request: Request, rows: list[Row], pad: int, choose: Chooser, windows: list[list[Window]]
) -> Tensor | CoptOutput:
    width = max(len(row.transcript.ids) for row in rows)
    padded = [row.transcript.ids + [pad] * (width - len(row.transcript.ids)) for row in rows]
    sequences: Any = torch.cat([request.ids, request.ids.new_tensor(padded)], 1).to(request.caller_device)
    as_dict = request.generation_config.return_dict_in_generate
    traces = [row.trace() for row in rows] if request.config and (as_dict or request.on_event) else []
    for index, trace in enumerate(traces):
        if request.on_event:
            request.on_event(TraceEvent(index, trace))
    if not as_dict:
        return sequences  # type: ignore[no-any-return]
    steps: Any = [None if kept is None else tuple(kept) for kept in (choose.scores, choose.logits)]
    output = CoptOutput(sequences, *steps)
    output.traces, output.windows = traces, windows
    return output
