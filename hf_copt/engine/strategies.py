"""The two `custom_generate` strategies: from a call's arguments to its result."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from hf_copt.core.config import CoptConfig
from hf_copt.core.events import TraceEvent
from hf_copt.core.rows.row import Row
from hf_copt.core.rows.rules import Rules
from hf_copt.core.rows.setup import make_row, warn_of_endings
from hf_copt.core.trace import Window
from hf_copt.core.validation import one_of
from hf_copt.engine.cache.build import build_cache, layer_factory, stock_layers
from hf_copt.engine.cache.kinds import layer_kind
from hf_copt.engine.call.output import CoptOutput
from hf_copt.engine.call.request import Request, read_request
from hf_copt.engine.call.stepping import stepper_factory
from hf_copt.engine.call.support import position_limit
from hf_copt.engine.compat import pad_id
from hf_copt.engine.decoding.batch import Batch
from hf_copt.engine.decoding.chooser import Chooser, StepOutputs
from hf_copt.engine.decoding.loop import decode
from hf_copt.engine.decoding.processors import Constraints, Processors
from hf_copt.engine.decoding.reencode import Reencoder
from hf_copt.engine.decoding.sampler import Sampler, split_warpers
from hf_copt.engine.decoding.stopping import StoppingChecks, Stream, is_guard
from hf_copt.engine.model.runner import ModelRunner
from hf_copt.engine.prefill.document import Layout, lay_out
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
            request = read_request(model, arguments, copt)
            windows = request.window_config
            reads_attention = request.has_document and bool(windows.capacity or windows.attention_calibration)
            runner = ModelRunner(model, request.synced, request.static_steps, reads_attention)
            with runner.adapters.following():
                return _run(request, runner, streamer)
    finally:
        if streamer is not None:
            streamer.end()


def _run(request: Request, runner: ModelRunner, streamer: Any) -> Tensor | CoptOutput:
    settings, ids, limit = request.generation_config, request.ids, _position_limit(request, runner)
    if (names := runner.adapters.names) and len(names) != len(ids):
        raise ValueError(f"`adapter_names` has {len(names)} names, but needs one for each of {len(ids)}.")
    # A document's layout makes sure of the room.
    room = [limit] * len(ids) if request.has_document else _positions_left(request, limit)
    rules = _rules(request, streaming=streamer is not None)
    rows = _rows(request, rules, room)
    layouts = _layouts(request, runner, rows, limit) if request.has_document else None
    pad = pad_id(settings)
    choose, checks = _chooser(request, rules, rows, pad), StoppingChecks(request.criteria, rows, ids, pad)
    if streamer is not None:
        streamer.put(ids.cpu())

    hidden = min(_hidden_tokens(rows, literal=False), max(room))
    steps = min(request.max_new_tokens, max(room)) + (hidden if rules.config.ensure_answer else _longest_skip(rows))
    columns = max(map(Layout.columns_needed, layouts)) if layouts else request.mask.shape[1]
    make_layer = layer_factory(request.cache, request.cache_implementation, columns + steps)
    stepper = stepper_factory(request, runner, steps, hidden if rules.replays and any(row.draft for row in rows) else 0)
    windows: list[list[Window]] = []
    if layouts is None:
        start = prefill(request, runner, make_layer)
    else:
        start, windows = prefill_windows(request, runner, layouts, make_layer)
    reencode = Reencoder(runner, request.prompts, partial(build_cache, request.model, make_layer))
    batch = Batch(runner, rows, start, stepper, None if layouts else reencode)
    del start
    runner.passes = 0
    decode(batch, choose, checks, None if streamer is None else Stream(streamer, rows, checks, pad))
    batch.stepper.close()
    runner.wait_for_peers()
    checks.report()
    _warn(request, rows, limit)
    return _result(request, rows, pad, choose, batch, windows)


def _rules(request: Request, streaming: bool) -> Rules:
    guards, config = list(filter(is_guard, request.criteria)), request.model.config.get_text_config(decoder=True)
    return Rules(
        config=request.config or CoptConfig(),
        vocabulary=request.vocabulary,
        max_new_tokens=request.max_new_tokens,
        end_ids=request.end_ids,
        stop_strings=request.stop_strings,
        constrained=request.allowed_tokens is not None or request.constraint_factory is not None,
        loops=(lambda tokens: any(guard._phase_loops(tokens) for guard in guards)) if guards else None,
        on_event=request.on_event,
        model_type=config.model_type,
        vocab_size=config.vocab_size,
        streaming=streaming,
        role=request.role,
    )


def _rows(request: Request, rules: Rules, room: list[int]) -> list[Row]:
    if request.config is None:
        return [Row(index, rules, None, left) for index, left in enumerate(room)]
    rows = [make_row(index, prompt, rules, room[index]) for index, prompt in enumerate(request.prompts)]
    if any(row.continues for row in rows):
        warnings.warn(
            "A prompt has closed thinking already, or ends part-way through the turn, so it is continued without "
            "CopT. To use CopT, end it at the start of the turn with thinking on (enable_thinking=True).",
            stacklevel=2,
        )
    return rows


def _layouts(request: Request, runner: ModelRunner, rows: list[Row], limit: int) -> list[Layout]:
    check_windows(request, runner)
    reserve = request.max_new_tokens + _hidden_tokens(rows, literal=True)
    layouts = lay_out(request, limit, reserve)
    # Windows cannot be encoded again, so a model with two rotations starts in the one that it may end in.
    reach = max(map(Layout.reach, layouts))
    runner.long_rotation = runner.short_limit is not None and reach + reserve > runner.short_limit
    return layouts


def _hidden_tokens(rows: list[Row], literal: bool) -> int:
    """The most that a draft and a side pass add to a raw stream. Unless `literal`, the budget bounds the draft."""
    cap, budget = rows[0].rules.config.draft_max_new_tokens, rows[0].rules.max_new_tokens
    draft = (cap or budget) if literal else min(cap or budget, budget)
    check = max(len(row.prompt.self_check.question) if row.prompt.self_check else 0 for row in rows)
    early_exit = len(words.check.question) if (words := rows[0].prompt.early_exit) else 0
    return early_exit + (_longest_skip(rows) + draft + 1 + check if any(row.draft for row in rows) else 0)


def _longest_skip(rows: list[Row]) -> int:
    markers = (row.markers for row in rows if row.draft and row.markers)
    return max((max(len(m.skip), len(m.tool_skip)) + len(m.after_close) for m in markers), default=0)


def _position_limit(request: Request, runner: ModelRunner) -> int:
    """The model's positions, or only those of its short rotation if the prompt could not be encoded again."""
    limit, short = position_limit(request.model), runner.short_limit
    if short is None or request.has_document or int(request.mask.sum(1).max()) > short:
        return limit
    recurrent = any(layer_kind(layer) == "recurrent" for layer in stock_layers(request.model))
    only_tokens = not (request.extra_inputs or runner.adapters.activated) and request.ids.shape == request.mask.shape
    return limit if only_tokens and not recurrent else short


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
        Processors(processors, rows, request.ids, request.prompts, pad),
        constraints if rules.constrained else None,
        Sampler(warpers, bool(settings.do_sample)),
        fallback=next(iter(rules.end_ids), None),
        scores=StepOutputs() if settings.return_dict_in_generate and settings.output_scores else None,
        logits=StepOutputs() if settings.return_dict_in_generate and settings.output_logits else None,
    )


def _warn(request: Request, rows: list[Row], limit: int) -> None:
    warn_of_endings(rows)
    if any(row.out_of_positions for row in rows):
        warnings.warn(
            f"The model's {limit} positions left a row less room than max_new_tokens. Shorten the prompt.", stacklevel=2
        )
    if request.config and not request.vocabulary.knows(max(max(row.raw) for row in rows)):
        warnings.warn(
            "The model chose a token that the tokenizer lacks, so traces and stop strings miss its text. If you added "
            "tokens, pass that tokenizer to the call: generate(..., tokenizer=tokenizer).",
            stacklevel=2,
        )


def _result(
    request: Request, rows: list[Row], pad: int, choose: Chooser, batch: Batch, windows: list[list[Window]]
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
    steps: Any = [kept and kept.aligned(rows, padded, batch.logits) for kept in (choose.scores, choose.logits)]
    output = CoptOutput(sequences, *steps)
    output.traces, output.windows, output._passes = traces, windows, batch.runner.passes
    return output
