"""Take a call's rows through the model: a batch of the first ones, which the others join as slots become free."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from hf_copt.core.config import CoptConfig
from hf_copt.core.presets import AUTO
from hf_copt.core.rows.row import Row
from hf_copt.core.rows.rules import Rules
from hf_copt.core.rows.setup import make_row, warn_of_endings
from hf_copt.core.rows.state import Prompt
from hf_copt.core.trace import Window
from hf_copt.engine.cache.build import build_cache, layer_factory
from hf_copt.engine.call.request import Request
from hf_copt.engine.call.room import hidden_tokens, most_steps, positions_left, usable_positions
from hf_copt.engine.call.speed import hedging_pays
from hf_copt.engine.call.stepping import stepper_factory
from hf_copt.engine.compat import left_padded, pad_id
from hf_copt.engine.decoding.batch import Batch, Prefilled
from hf_copt.engine.decoding.chooser import Chooser, StepOutputs
from hf_copt.engine.decoding.constraints import Constraints
from hf_copt.engine.decoding.loop import decode
from hf_copt.engine.decoding.processors import OwnAges, Processors, may_tell_rows_apart
from hf_copt.engine.decoding.reencode import Reencoder
from hf_copt.engine.decoding.sampler import Sampler, split_warpers
from hf_copt.engine.decoding.stopping import StoppingChecks, Stream, is_guard
from hf_copt.engine.model.cudnn import without_cudnn_attention
from hf_copt.engine.model.runner import ModelRunner
from hf_copt.engine.prefill.common_start import CommonStart
from hf_copt.engine.prefill.document import Layout, lay_out
from hf_copt.engine.prefill.parallel_comp import check_windows, prefill_windows
from hf_copt.engine.prefill.prompt import prefill


class Call:
    """Makes the rows of one call, and runs them.

    Attributes:
        windows: Those of each row's document, once it has been read.
    """

    choose: Chooser
    _checks: StoppingChecks
    _waiting: Iterator[Row]

    def __init__(self, request: Request, streamer: Any = None) -> None:
        windows = request.window_config
        reads_attention = request.has_document and bool(windows.capacity or windows.attention_calibration)
        self.runner = ModelRunner(request.model, request.synced, request.static_steps, reads_attention)
        self.request, self._streamer, self.pad = request, streamer, pad_id(request.generation_config)
        self.windows: list[list[Window]] = []
        self._rules, self._limit = _rules(request, streamer is not None), usable_positions(request, self.runner)
        self._common: CommonStart | None = None
        self._continued = False  # whether the caller has been told of a prompt that gets no draft

    def row(self, index: int, prompt: Sequence[int], length: int, budget: int | None = None) -> Row:
        """The row for a `prompt` that takes `length` positions, with a `budget` of its own or else the call's."""
        rules = self._rules if budget is None else replace(self._rules, max_new_tokens=budget)
        # A document's layout makes sure of the room.
        room = self._limit if self.request.has_document else positions_left(length, self._limit)
        if self.request.config is None:
            return Row(index, rules, None, room, Prompt(prompt))
        row = make_row(index, prompt, rules, room)
        if row.continues and rules.role in ("reply", "draft") and not self._continued:
            self._continued = True
            warnings.warn(
                "A prompt has closed thinking already, or ends part-way through the turn, so it is continued without "
                "CopT. To use CopT, end it at the start of the turn with thinking on (enable_thinking=True).",
                stacklevel=2,
            )
        return row

    def run(self, rows: list[Row] | Iterator[Row]) -> Iterator[Row]:
        """Yield each row when it is final. `rows` are those of the request, or else any number, read lazily."""
        request, known = self.request, rows if isinstance(rows, list) else []
        slots, self._waiting = request.max_running_rows or len(known), iter(rows)
        group = list(islice(self._waiting, slots))
        if len(group) < len(known) or not known:
            self._common = CommonStart(request.prompts)
        layouts = self._layouts(group) if request.has_document else None
        self.choose = self._chooser(known, group)
        self._checks = StoppingChecks(request.criteria, known, request.ids, self.pad)
        self._checks.admit(group)
        stream = None
        if self._streamer is not None:
            self._streamer.put(request.ids.cpu())
            stream = Stream(self._streamer, known, self._checks, self.pad)
        while group:
            # A model with two rotations changes them for the whole batch, so no row can join it.
            refills = self._common is not None and 1 < slots == len(group) and self.runner.short_limit is None
            batch = self._start(group, layouts, refills)
            for row in decode(batch, self, self.choose, self._checks, stream):
                if self.choose.constraints is not None:
                    self.choose.constraints.forget(row)
                with self._checks.paused():
                    yield row
            batch.stepper.close()
            del batch
            group = self.take(slots)
        yield from self._checks.final_rows()
        self.runner.wait_for_peers()
        self._checks.report()

    def take(self, count: int) -> list[Row]:
        late = self._checks.call_is_late()
        with self._checks.paused():
            rows = list(self._waiting if late else islice(self._waiting, count))
        self._checks.admit(rows)
        if late:
            for row in rows:
                row.interrupt("time_limit")
            return []
        if rows:
            self.choose.processors.admit(rows)
        return rows

    def prefill(self, rows: list[Row], batch: Batch) -> Prefilled:
        request = self._request_for(rows)
        batch.stepper.expect(request.mask.shape[1] + most_steps(rows), hidden_tokens(rows, literal=False))
        with without_cudnn_attention():
            return prefill(
                request, self.runner, layer_factory(request.cache, request.cache_implementation), self._common
            )

    def warn(self, rows: Sequence[Row]) -> None:
        """Tell the caller of what these finished rows could not do."""
        warn_of_endings(rows)
        if any(row.out_of_positions for row in rows):
            warnings.warn(
                f"The model's {self._limit} positions left a row less room than max_new_tokens. Shorten the prompt.",
                stacklevel=2,
            )
        highest = max(chain.from_iterable(row.raw for row in rows), default=0)
        if self.request.config and not self.request.vocabulary.knows(highest):
            warnings.warn(
                "The model chose a token that the tokenizer lacks, so traces and stop strings miss its text. If you "
                "added tokens, pass that tokenizer to the call: generate(..., tokenizer=tokenizer).",
                stacklevel=2,
            )

    def _request_for(self, rows: list[Row]) -> Request:
        return self.request if self._common is None else self.request.for_rows(rows)

    def _start(self, rows: list[Row], layouts: list[Layout] | None, refills: bool) -> Batch:
        request, runner, steps = self._request_for(rows), self.runner, most_steps(rows)
        columns = max(map(Layout.columns_needed, layouts)) if layouts else request.mask.shape[1]
        make_layer = layer_factory(request.cache, request.cache_implementation, None if refills else columns + steps)
        drafts = any(row.draft for row in rows) or (refills and self._rules.config.draft is not False)
        longest_span = max(1, hidden_tokens(rows, literal=False)) if self._rules.replays and drafts else 0
        stepper, passes = stepper_factory(request, runner, steps, longest_span), runner.passes
        if layouts is None:
            start = prefill(request, runner, make_layer, self._common)
        else:
            start, self.windows = prefill_windows(request, runner, layouts, make_layer)
        runner.passes = passes
        reencode = None if layouts else Reencoder(runner, partial(build_cache, request.model, make_layer))
        return Batch(runner, rows, start, stepper, reencode, refills, self._rows_with_hedges(start))

    def _rows_with_hedges(self, start: Prefilled) -> float:
        """How many slots the batch may have, hedges included."""
        request = self.request
        if self._rules.config.hedge == AUTO:
            # A processor of the caller's may keep a state for each row, which a hedge would upset.
            pays = hedging_pays(request.model, {"synced_gpus": request.synced}, start.cache, start.mask)
            if not pays or may_tell_rows_apart(request.processors):
                return 0
        return request.max_running_rows or math.inf

    def _layouts(self, rows: list[Row]) -> list[Layout]:
        request, runner = self.request, self.runner
        check_windows(request, runner)
        reserve = request.max_new_tokens + hidden_tokens(rows, literal=True)
        layouts = lay_out(request, self._limit, reserve)
        # Windows cannot be encoded again, so a model with two rotations starts in the one that it may end in.
        reach = max(map(Layout.reach, layouts))
        runner.long_rotation = runner.short_limit is not None and reach + reserve > runner.short_limit
        return layouts

    def _chooser(self, known: list[Row], first: list[Row]) -> Chooser:
        request, settings = self.request, self.request.generation_config
        processors, warpers = split_warpers(request.processors)
        own_ages, device = None, request.ids.device
        if self._common is not None and may_tell_rows_apart(processors):
            own_ages = OwnAges(left_padded(request.prompts, self.pad, device)[0] if known else None, self.pad)
        constraints = Constraints(
            request.ids if known else None,
            settings.num_return_sequences,
            request.allowed_tokens,
            request.constraint_factory,
        )
        return Chooser(
            Processors(processors, first, request.ids.shape[1], self.pad, device, own_ages),
            constraints if self._rules.constrained else None,
            Sampler(warpers, bool(settings.do_sample)),
            fallback=next(iter(request.end_ids), None),
            scores=StepOutputs() if known and settings.return_dict_in_generate and settings.output_scores else None,
            logits=StepOutputs() if known and settings.return_dict_in_generate and settings.output_logits else None,
        )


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
