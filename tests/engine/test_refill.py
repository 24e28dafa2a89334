"""A finished row makes room for the next prompt. test_combinations.py mixes that with the other options."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from prompt_reading import assert_equal, free_passes, generate, prompt_passes, text, tokens_in  # noqa: F401
from scripted import Recorder
from testbed import EASY, HARD, MIXED, OPTIONS, encode, load, run, sums, usual
from tiny_models import FAMILIES, build, family
from transformers import DynamicCache, StoppingCriteria

import hf_copt
from hf_copt.engine.decoding import batch, stopping
from hf_copt.engine.model import attention
from hf_copt.engine.replies import generate_replies
from hf_copt.engine.steps import static

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# The longest prompts come last, so that the cache has to gain columns in front.
UNEVEN = [text(length, seed) for seed, length in enumerate([3, 8, 5, 34, 2, 61])]
# One family for each kind of layer, of position and of attention.
KINDS = [
    name for name in FAMILIES if not name.startswith(("Qwen2", "Qwen3-", "Gemma 2", "Gemma 3", "GLM", "Phi", "Sm"))
]


@pytest.fixture
def batches(monkeypatch):
    """For each step: the slots, the rows in them that run, and the cache's bytes."""
    feed, seen = batch.Batch.feed, []

    def watched(self, *args):
        feed(self, *args)
        seen.append((len(self.rows), sum(not row.done for row in self.rows), hf_copt.cache_memory_bytes(self.cache)))

    monkeypatch.setattr(batch.Batch, "feed", watched)
    return seen


def prompt(question, name="qwen3"):
    return encode(load(name)[1], [question])["input_ids"][0].tolist()


def replies(prompts, name="qwen3", slots=2, **options):
    model, tokenizer = load(name)
    return generate_replies(model, prompts, max_running_rows=slots, tokenizer=tokenizer, **OPTIONS | options)


@pytest.mark.parametrize("show_draft", ["adaptive", "never"])
@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_cache_gives_the_replies_of_one_batch(name, show_draft):
    model = family(name)
    # Hidden drafts are not charged, so the rows end at different steps.
    options = {"show_draft": show_draft, "ensure_answer": True, "max_new_tokens": 40, "max_thinking_tokens": 8}
    assert_equal(generate(model, UNEVEN, max_running_rows=2, **options), generate(model, UNEVEN, **options))


@pytest.mark.parametrize("name", ["Llama", "gpt-oss", "DeepSeek-V3"])
def test_attending_row_by_row_skips_the_padding_and_changes_nothing(name, monkeypatch):
    model, attend, keys = family(name), attention._attend, []
    monkeypatch.setattr(attention, "_attend", lambda *args, **kwargs: keys.append(args[1]) or attend(*args, **kwargs))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    outputs, read = [], []
    for least in (math.inf, 1):
        monkeypatch.setattr(attention, "MIN_SKIPPED_NUMBERS", least)
        keys.clear()
        outputs.append(generate(model, UNEVEN, show_draft="never"))
        read.append(sum(key.numel() for key in keys))
    assert_equal(*outputs)
    assert read[1] < 0.7 * read[0]


@pytest.mark.parametrize("show_draft", ["adaptive", "never"])
@pytest.mark.parametrize("name", ["Llama", "gpt-oss", "Qwen3.5"])
def test_a_static_cache_grows_for_a_prompt_that_does_not_fit_it(name, show_draft, monkeypatch):
    monkeypatch.setattr(static, "CAPACITY_STEP", 4)
    monkeypatch.setattr(static, "SLACK", 2)
    model, rows = family(name), [*UNEVEN[:4], text(200, 7), *UNEVEN[4:]]
    options = {"show_draft": show_draft, "ensure_answer": True, "max_new_tokens": 40, "max_thinking_tokens": 8}
    fixed = generate(model, rows, max_running_rows=3, cache_implementation="static", **options)
    assert_equal(fixed, generate(model, rows, **options))


def test_a_static_step_keeps_its_tensors_while_rows_join(monkeypatch):
    made, make = [], static.StaticStep
    monkeypatch.setattr(static.StaticStep, "__init__", lambda *args, init=make.__init__: made.append(init(*args)))
    out = run("qwen3", MIXED * 3, cache_implementation="static", max_running_rows=2)
    assert [trace.raw_ids for trace in out.traces] == [trace.raw_ids for trace in usual("qwen3")] * 3
    assert len(made) <= 2  # for two rows, and for the last one


@pytest.mark.parametrize("granularity", ["token", "channel"])
@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_an_int8_cache_gives_the_same_replies(name, granularity):
    cache = {"past_key_values": hf_copt.Int8Cache(load(name)[0].config, 4, granularity), "gate": "logprob"}
    questions = [EASY, MIXED[3], HARD, *MIXED, " ".join([HARD] * 5)]
    refilled, whole = (run(name, questions, **cache, max_running_rows=rows) for rows in (2, None))
    assert [trace.raw_ids for trace in refilled.traces[:-1]] == [trace.raw_ids for trace in whole.traces[:-1]]
    assert refilled.traces[-1].raw_ids[:3] == whole.traces[-1].raw_ids[:3]


def test_a_model_with_two_rotations_runs_batch_by_batch():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    model = build(
        "phi3", rope_parameters=rope | {"original_max_position_embeddings": 40}, original_max_position_embeddings=40
    )
    pairs = [generate(model, UNEVEN[first : first + 2]).traces for first in (0, 2, 4)]
    traces = generate(model, UNEVEN, max_running_rows=2).traces
    assert [trace.raw_ids for trace in traces] == [trace.raw_ids for pair in pairs for trace in pair]


def test_no_slot_idles_while_prompts_wait_and_the_cache_does_not_grow_with_them(batches):
    sizes = []
    for count in (10, 100):
        batches.clear()
        run("qwen3", [question for question, _ in sums(10)] * (count // 10), max_running_rows=4, max_new_tokens=60)
        sizes.append(max(size for _, _, size in batches))
    full = [busy for slots, busy, _ in batches if slots == 4]
    assert max(slots for slots, _, _ in batches) == 4 and len(full) > 0.9 * len(batches)
    assert 4 * len(full) - sum(full) <= 100  # a slot idles only for the step in which its row ends
    assert sizes[1] <= 1.1 * sizes[0]


@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("name", ["Llama", "gpt-oss", "Qwen3.5"])
def test_a_system_prompt_is_prefilled_once(name, slots, free_passes):  # noqa: F811
    model, rows = family(name), [text(100, 50) + text(4, seed) for seed in range(7)]
    with prompt_passes(model) as shapes:
        out = generate(model, rows, max_running_rows=slots)
    assert tokens_in(shapes) == 100 + 7 * 4
    assert len(shapes) == 1 + math.ceil(7 / slots)  # rows that join together share a pass
    assert_equal(out, generate(model, rows))


def test_a_processor_finds_each_row_at_its_own_place():
    def one_digit(ids, scores):
        scores[torch.arange(len(MIXED)), 12 + torch.arange(len(MIXED))] = 1e4
        return scores

    options = {"logits_processor": [one_digit], "max_new_tokens": 8}
    assert torch.equal(*(run("qwen3", MIXED, **options, max_running_rows=rows).sequences for rows in (2, None)))


def test_a_processor_counts_each_reply_s_own_tokens():
    width, end = encode(load("qwen3")[1], MIXED)["input_ids"].shape[1], load("qwen3")[1].eos_token_id

    def ten_tokens(ids, scores):
        scores[:, end] = 1e4 if ids.shape[1] - width >= 10 else -1e4
        return scores

    options = {"logits_processor": [ten_tokens], "tau_a": math.inf}
    assert [t.total_tokens for t in run("qwen3", MIXED, max_running_rows=2, **options).traces] == [11] * 5
    assert [reply.trace.total_tokens for reply in replies([prompt(HARD)] * 5, **options)] == [11] * 5


def test_a_row_s_deadline_waits_for_a_slow_reader(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(stopping, "time", SimpleNamespace(monotonic=lambda: now[0], time=lambda: now[0]))
    for reply in replies([prompt(question) for question in MIXED], max_time=5):
        assert reply.trace.finish_reason == "eos"
        now[0] += 10


def test_each_row_keeps_its_adapter():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model, rows = peft.get_peft_model(family("Qwen3.5"), config).eval(), [text(30, 50) + row for row in UNEVEN[:5]]
    names = {"adapter_names": ["default", "default", "__base__", "default", "__base__"]}
    assert_equal(generate(model, rows, max_running_rows=2, **names), generate(model, rows, **names))


def test_a_trace_comes_when_its_row_finishes_and_the_recorder_keeps_the_order():
    events, recorder = [], hf_copt.TraceRecorder()
    for questions in ([EASY], [HARD, EASY, MIXED[3]]):
        events.clear()
        run("qwen3", questions, max_running_rows=2, on_event=lambda event: events.append(event) or recorder(event))
    ends = [at for at, event in enumerate(events) if isinstance(event, hf_copt.TraceEvent)]
    assert [events[at].row for at in ends] == [1, 2, 0]
    assert min(at for at, event in enumerate(events) if event.row == 2) == ends[0] + 2
    assert [t.answer for t in recorder.traces] == [t.answer for t in usual("qwen3", [EASY, HARD, EASY, MIXED[3]])]


def test_hedges_get_only_the_slots_that_no_prompt_waits_for(batches):
    options = {"gate": "logprob", "tau_a": -math.inf, "hedge": True}
    traces = run("qwen3", [HARD] * 4, max_running_rows=3, **options).traces
    assert [bool(trace.hedged_tokens) for trace in traces] == [False, False, False, True]
    assert max(slots for slots, _, _ in batches) == 3


def test_a_deadline_ends_the_rows_that_wait_too():
    guard = hf_copt.GenerationGuard(max_seconds=1e-9)
    traces = run("qwen3", MIXED, max_running_rows=2, stopping_criteria=[guard]).traces
    assert [trace.finish_reason for trace in traces] == guard.reasons == ["time_limit"] * len(MIXED)
    assert [trace.total_tokens for trace in traces] == [1, 1, 0, 0, 0]


class Never(StoppingCriteria):
    def __call__(self, ids, scores):
        return torch.zeros(len(ids), dtype=torch.bool)


def filled_cache():
    model, cache = load("qwen3")[0], DynamicCache()
    model(torch.tensor([prompt(EASY)[:2]]), past_key_values=cache)
    return cache


@pytest.mark.parametrize(
    ("name", "make", "named"),
    [
        ("streamer", Recorder, "`streamer`"),
        ("stopping_criteria", lambda: [Never()], "`stopping_criteria`"),
        ("document", lambda: "a 6", "a document"),
        ("past_key_values", filled_cache, "a cache that already holds tokens"),
        ("prompt_lookup_num_tokens", lambda: 4, "`prompt_lookup_num_tokens` works on one row"),
        ("max_running_rows", lambda: 0, "`max_running_rows` must be a whole number"),
    ],
)
def test_what_cannot_work_is_refused_by_name(name, make, named):
    with pytest.raises(ValueError, match=named):
        run("qwen3", [EASY] * 3, **{"max_running_rows": 2, name: make()})


def test_a_streamer_works_while_no_row_waits():
    streamer = Recorder()
    assert torch.equal(run("qwen3", [EASY, HARD], max_running_rows=2, streamer=streamer).sequences, streamer.tokens())


@pytest.mark.parametrize("options", [{}, {"stopping_criteria": [Never()]}, {"cache_implementation": "static"}])
def test_replies_equal_those_of_generate(name, options):
    events = []
    got = sorted(
        replies([prompt(q, name) for q in MIXED], name, on_event=events.append, **options), key=lambda r: r.index
    )
    assert [reply.trace.raw_ids for reply in got] == [trace.raw_ids for trace in usual(name)]
    assert [reply.tokens for reply in got] == run(name, MIXED)._tokens
    assert {e.row: e.trace for e in events if isinstance(e, hf_copt.TraceEvent)} == {r.index: r.trace for r in got}


def test_an_endless_source_is_read_only_as_slots_become_free():
    read = []
    source = (read.append(question) or prompt(question) for question in itertools.cycle(MIXED))
    for count, _ in enumerate(itertools.islice(replies(source, slots=3), 12)):
        assert len(read) <= 3 + count
        assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


@pytest.mark.parametrize(("bad", "cause"), [([], "empty"), ([5] * 100_000, "positions")])
def test_the_rows_before_a_bad_prompt_are_finished(bad, cause):
    done = []
    with pytest.raises(ValueError, match=cause):
        done += (reply.index for reply in replies([prompt(HARD), prompt(EASY), bad, prompt(EASY)]))
    assert done == [1, 0]


def test_each_prompt_has_its_own_budget_and_deadline():
    prompts = [prompt(question) for question in MIXED]
    got = replies(prompts, max_new_tokens=None, max_length=34, draft=False, min_new_tokens=34)
    assert {reply.index: 34 - len(reply.tokens) for reply in got} == dict(enumerate(len(prompt(q)) for q in MIXED))
    assert [reply.trace.total_tokens for reply in replies(prompts, max_time=1e-9)] == [1] * len(MIXED)


def test_the_ordinary_role_writes_what_stock_generate_does(name):
    model, tokenizer = load(name)
    inputs = encode(tokenizer, [HARD])
    (stock,) = model.generate(**inputs, max_new_tokens=160)[:, inputs["input_ids"].shape[1] :].tolist()
    (reply,) = replies([prompt(HARD, name)], name, role="ordinary", max_thinking_tokens=3)
    assert reply.tokens == stock
    assert reply.trace.thinking and reply.trace.answer.startswith("the answer is")
