import itertools

import pytest
import torch
from scripted import Recorder, byte_tokenizer
from slow_reference import assert_same
from testbed import HARD, MIXED, OPTIONS, SMOL, encode, load, run, usual
from tiny_models import build, family
from transformers import AutoTokenizer, pipeline

import hf_copt
from hf_copt import Int8Cache, ParallelCompConfig, document_inputs
from hf_copt.engine.compat import cache_keyword
from hf_copt.engine.prefill.document import cut_windows

IDS = torch.randint(2, 140, (1, 61), generator=torch.Generator().manual_seed(0))
SPAN = (4, 51)  # in windows of at most 12: 12, 12, 12 and 11 tokens
CHUNKS = [(4, 16), (16, 28), (28, 40), (40, 51)]
OUTPUTS = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True, "eos_token_id": 999}


def generate(model, ids=IDS, **options):
    settings = {"custom_generate": "parallel_comp", "document_span": SPAN, "window_size": 12, "window_overlap": 0}
    return model.generate(ids, **settings | OUTPUTS | options)


def assert_same_logits(first, second):
    torch.testing.assert_close(torch.stack(first.logits), torch.stack(second.logits), atol=1e-4, rtol=1e-4)


def one_pass(model, out, hide=None, **options):
    """The prompt's kept windows and the new tokens in a single pass, with a block mask and repeated positions.

    `hide(layer)` gives `(heads, queries, keys)`, true for what that layer must not see besides.
    """
    kept = [window.span for window in out.windows[0] if window.kept]
    after = out.sequences.shape[1] - 1 - SPAN[1]
    columns = [*range(4), *(c for span in kept for c in range(*span)), *range(SPAN[1], SPAN[1] + after)]
    start = 4 + max(stop - first for first, stop in kept)
    positions = [*range(4), *(4 + i for first, stop in kept for i in range(stop - first)), *range(start, start + after)]
    block = torch.tensor([-1] * 4 + [n for n, span in enumerate(kept) for _ in range(*span)] + [-1] * after)
    allowed = ((block[:, None] == block) | (block[:, None] < 0) | (block < 0)).tril()

    def mask_layer(module, args, kwargs):
        seen = allowed[None] & ~hide(module.layer_idx) if hide else allowed[None]
        return args, kwargs | {"attention_mask": torch.where(seen, 0.0, -torch.inf)[None]}

    hooks = [layer.self_attn.register_forward_pre_hook(mask_layer, with_kwargs=True) for layer in model.model.layers]
    with torch.no_grad():
        output = model(out.sequences[:, columns], position_ids=torch.tensor([positions]), use_cache=False, **options)
    for hook in hooks:
        hook.remove()
    return output


@pytest.mark.parametrize("name", ["Llama", "Qwen3", "DeepSeek-V3", "GPT-2"])
def test_one_window_equals_plain_generate(name):
    model = family(name)
    assert_same_logits(generate(model, window_size=None), model.generate(IDS, **OUTPUTS))


@pytest.mark.parametrize("eviction", ["window", "stage"])
def test_a_capacity_that_holds_everything_changes_nothing(eviction):
    model = family("Llama")
    assert_same_logits(generate(model, capacity=12 if eviction == "window" else 16, eviction=eviction), generate(model))


def test_a_long_window_gives_the_same_in_pieces(monkeypatch):
    model, options = family("Llama"), {"window_size": 24, "capacity": 10}
    whole = generate(model, **options)
    monkeypatch.setattr("hf_copt.engine.prefill.parallel_comp.PIECE_TOKENS", 8)
    assert_same_logits(generate(model, **options), whole)


@pytest.mark.parametrize("keep", [4, 2, 1])
@pytest.mark.parametrize("batch", [1, None])
def test_the_kept_windows_equal_one_pass_with_a_block_mask(keep, batch):
    model = family("Llama")
    out = generate(model, keep_windows=keep, window_batch_size=batch)
    assert torch.equal(out.sequences[:, :61], IDS)
    torch.testing.assert_close(torch.cat(out.logits), one_pass(model, out).logits[0, -5:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rank_tokens", [None, 3])
def test_the_windows_with_the_lowest_loss_of_the_question_are_kept(rank_tokens):
    model, count = family("Llama"), rank_tokens or 10
    (windows,) = generate(model, keep_windows=2, rank_tokens=rank_tokens).windows
    losses = []
    for first, stop in CHUNKS:
        ids = torch.cat([IDS[:, :4], IDS[:, first:stop], IDS[:, 51:]], 1)
        losses.append(torch.nn.functional.cross_entropy(model(ids).logits[0, -count - 1 : -1], ids[0, -count:]).item())
    assert [window.span for window in windows] == CHUNKS
    assert [window.loss for window in windows] == pytest.approx(losses, abs=1e-4)
    assert [window.kept for window in windows] == [loss in sorted(losses)[:2] for loss in losses]


def test_a_tie_keeps_the_earlier_window():
    ids = torch.cat([IDS[:, :4], IDS[:, 4:16].repeat(1, 3), IDS[:, 51:]], 1)
    out = generate(family("Llama"), ids, document_span=(4, 40), keep_windows=2, window_batch_size=1)
    assert [window.kept for window in out.windows[0]] == [True, True, False]


@pytest.mark.parametrize("eviction", ["window", "stage"])
def test_eviction_equals_masking_the_keys_that_the_last_tokens_used_least(eviction):
    model = build("llama", attn_implementation="eager")
    out = generate(model, window_size=47, capacity=20, eviction=eviction)
    stop, count, first_blind = (51, 20, 51) if eviction == "window" else (53, 12, 61)
    attentions = model(IDS, output_attentions=True).attentions

    def hide(layer):
        usage = attentions[layer][0, :, -8:, 4:stop].sum(1).view(2, 2, -1).mean(1)
        pooled = torch.nn.functional.max_pool1d(usage, 7, 1, 3).tolist()
        hidden = torch.zeros(4, 65, 65, dtype=torch.bool)
        for head in range(4):
            dropped = sorted(range(stop - 4), key=lambda key: (-pooled[head // 2][key], key))[count:]
            hidden[head, first_blind:, [4 + key for key in dropped]] = True
        return hidden

    torch.testing.assert_close(torch.cat(out.logits), one_pass(model, out, hide).logits[0, -5:], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(out.logits[1], generate(model, window_size=47).logits[1], atol=1e-3)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_calibration_masks_the_keys_that_draw_too_much_attention(cache):
    model = build("llama", attn_implementation="eager")
    out = generate(model, window_size=47, attention_calibration=[("sink", range(1, 2))], cache_implementation=cache)
    heavy = model(IDS, output_attentions=True).attentions[1][0, :, -1] > 0.1
    hidden = torch.zeros(2, 4, 65, 65, dtype=torch.bool)
    hidden[1, :, 51:, :61] = heavy[:, None]
    assert heavy.any()
    expected = one_pass(model, out, hidden.__getitem__).logits[0, -5:]
    torch.testing.assert_close(torch.cat(out.logits), expected, atol=1e-4, rtol=1e-4)
    untouched = generate(model, window_size=47, attention_calibration=[("middle", (0, 2))])
    assert_same_logits(untouched, generate(model, window_size=47))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "options", [{}, {"capacity": 6, "eviction": "stage", "attention_calibration": [("all", (0, 2))]}]
)
def test_a_row_alone_equals_the_row_in_a_padded_batch(side, options):
    model, streamer, padding = family("Llama"), Recorder(), torch.zeros(1, 21, dtype=torch.long)
    short = torch.cat([padding, IDS[:, 21:]][:: 1 if side == "left" else -1], 1)
    ids, spans = torch.cat([IDS, short]), [SPAN, (21, 50) if side == "left" else (0, 29)]
    out = generate(model, ids, attention_mask=(ids != 0).long(), document_span=spans, streamer=streamer, **options)
    alone = [generate(model, **options), generate(model, IDS[:, 21:], document_span=(0, 29), **options)]
    expected = torch.cat([torch.stack(single.logits) for single in alone], 1)
    torch.testing.assert_close(torch.stack(out.logits), expected, atol=1e-4, rtol=1e-4)
    assert out.windows[1][0].span == (spans[1][0], spans[1][0] + 10)
    assert torch.equal(streamer.tokens(), out.sequences)


def test_sampling_processors_criteria_and_stored_options_work():
    model = family("Llama")
    options = {
        "repetition_penalty": 1.5,
        "do_sample": True,
        "top_k": 1,
        "num_return_sequences": 2,
        "output_scores": True,
    }
    options["stopping_criteria"] = [lambda ids, scores: torch.tensor(ids.shape[1] >= 64)]
    out, stock = generate(model, window_size=None, **options), model.generate(IDS, **OUTPUTS, **options)
    assert torch.equal(out.sequences, stock.sequences)
    torch.testing.assert_close(out.scores, stock.scores, atol=1e-4, rtol=1e-4)
    model.generation_config.parallel_comp_config = {"window_size": 10, "keep_windows": 1}
    (windows,) = generate(model, window_size=None, parallel_comp_config=ParallelCompConfig(keep_windows=2)).windows
    assert (len(windows), sum(window.kept for window in windows)) == (5, 2)


@pytest.mark.parametrize("name", ["qwen3", "qwen2"])
@pytest.mark.parametrize("show_draft", ["adaptive", "never"])
def test_with_one_window_copt_over_parallel_comp_equals_copt(name, show_draft):
    width = encode(load(name)[1], MIXED[:3])["input_ids"].shape[1]
    windowed = run(name, MIXED[:3], document_span=(width - 11, width - 7), show_draft=show_draft)
    assert_same(windowed.traces, usual(name, MIXED[:3], show_draft))
    assert [len(windows) for windows in windowed.windows] == [1, 1, 1]


def test_copt_over_thinned_and_calibrated_windows_in_a_batch_and_in_int8():
    model, _ = load("qwen3")
    options = {"window_size": 8, "keep_windows": 2, "capacity": 6, "attention_calibration": [("all", (2, 4))]}
    options |= {"tau_a": -9.0, "max_thinking_tokens": 12, "draft_max_new_tokens": 30}
    batch = run("qwen3", [MIXED[2], HARD], document_span=[(10, 26), (4, 26)], **options).traces
    assert_same(batch[:1], run("qwen3", [MIXED[2]], document_span=(4, 20), **options).traces)
    small = {cache_keyword(model): Int8Cache(model.config, recent_window=2)}
    (rounded,) = run("qwen3", [HARD], document_span=(4, 26), **options, **small).traces
    assert rounded.draft == batch[1].draft
    assert rounded.kappa_r != batch[1].kappa_r


def test_a_document_may_be_longer_than_the_models_positions():
    out = generate(build("gpt2", max_position_embeddings=32), window_size=None)
    assert [window.span for window in out.windows[0]] == CHUNKS
    unbounded = generate(build("gpt2", max_position_embeddings=50), max_new_tokens=None)
    assert unbounded.sequences.shape[1] == 61 + 20


@pytest.mark.parametrize("document", ["Plain text, twice. Plain text", "\n  😀 naïve 東京 \n"])
def test_the_helper_finds_the_tokens_of_the_document(document):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    chats = [[{"role": "user", "content": f"{lead}\n\n{document}\n\nWhy?"}] for lead in ("Read.", "Now read this.")]
    inputs = document_inputs(tokenizer, chats, document)
    for ids, span in zip(inputs["input_ids"], inputs["document_span"], strict=True):
        assert tokenizer.decode(ids[slice(*span)]).strip() == document.strip()
    with pytest.raises(ValueError, match="not in the prompt"):
        document_inputs(tokenizer, chats[0], "Something else")


def test_a_pipeline_names_the_document_by_its_text():
    model, tokenizer = load("qwen3")
    pipe, events = pipeline("text-generation", model=model, tokenizer=tokenizer), []
    options = {"window_size": 4, "max_new_tokens": 8, "do_sample": False, "custom_generate": hf_copt.parallel_comp}
    options |= {"window_overlap": 0}
    chat, document = [{"role": "user", "content": HARD}], " a 0 b 7 c 4 d 3"
    (result,) = pipe(chat, document=document, return_tensors=True, on_event=events.append, **options)
    direct = model.generate(**document_inputs(tokenizer, chat, document), **options)
    assert result["generated_token_ids"] == direct[0].tolist()
    assert [(event.done, event.total, len(event.windows)) for event in events[:2]] == [(0, 2, 0), (2, 2, 2)]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Llama", {"document_span": (4, 62)}, "out of range"),
        ("Llama", {"document_span": (9, 4)}, "out of range"),
        ("Llama", {"document_span": (4, 61)}, "empty question"),
        ("Llama", {"document_span": None}, "document_span="),
        ("Llama", {"document_span": [SPAN, SPAN]}, "2 pairs for 1 rows"),
        ("Llama", {"document_span": "4:51"}, "must be .start, end."),
        ("Llama", {"window_size": 1010}, "at most 1005"),
        ("Llama", {"window_size": None, "max_new_tokens": 1020}, "do not fit"),
        ("Llama", {"keep_windows": -3}, "at least 1"),
        ("Llama", {"keep_window": 3}, "Did you mean `keep_windows`"),
        ("Llama", {"eviction": "stage"}, "`capacity` is not set"),
        ("Llama", {"attention_calibration": [("sink", (0, 3))]}, "reaches layer 3"),
        ("Llama", {"attention_calibration": ["sink"]}, "list of .region, layer range."),
        ("Llama", {"tau_a": 1}, "option of CopT"),
        ("Llama", {"custom_generate": "copt", "output_logits": False, "tokenizer": byte_tokenizer()}, "marker"),
        ("Mistral", {}, "sliding-window layers"),
        ("Qwen3.5", {}, "recurrent"),
    ],
)
def test_what_cannot_work_is_refused_before_any_pass(name, options, message):
    model = family(name)
    with (
        model.register_forward_pre_hook(lambda *_: pytest.fail("a pass ran")),
        pytest.raises(ValueError, match=message),
    ):
        generate(model, **options)


def test_under_copt_the_drafts_cap_must_fit_too():
    model, tokenizer = family("Llama"), load("qwen3")[1]
    options = OPTIONS | {"custom_generate": "copt", "tokenizer": tokenizer, "document_span": (4, 20)}
    with pytest.raises(ValueError, match="draft_max_new_tokens"):
        model.generate(**encode(tokenizer, [HARD]), **options)


def test_overlapping_windows_are_even_and_cover_the_document():
    for length, size, overlap in itertools.product(range(1, 60, 7), (5, 16, 33), (0, 1, 4)):
        chunks = cut_windows(length, size, overlap)
        lengths = [stop - start for start, stop in chunks]
        assert (chunks[0][0], chunks[-1][1]) == (0, length) and min(lengths) + 1 >= max(lengths) <= size
        assert all(stop - start == overlap for (_, stop), (start, _) in itertools.pairwise(chunks))


@pytest.mark.parametrize(("size", "fact"), [(48, 12), (128, 32), (400, 64)])
def test_by_default_a_fact_lies_whole_in_some_window_wherever_it_stands(size, fact):
    ids = torch.randint(2, 140, (1, 610), generator=torch.Generator().manual_seed(0))
    options = {"document_span": (4, 600), "window_size": size, "window_overlap": None, "max_new_tokens": 1}
    spans = [
        window.span for window in generate(family("Llama", max_position_embeddings=512), ids, **options).windows[0]
    ]
    assert len(spans) > 1
    assert all(any(start <= at and at + fact <= stop for start, stop in spans) for at in range(4, 601 - fact))


@pytest.mark.parametrize(("positions", "options", "dropped"), [(64, {}, 0), (64, {"keep_windows": 2}, 2), (46, {}, 1)])
def test_by_default_nothing_is_dropped_of_a_document_that_fits(positions, options, dropped):
    model = family("Llama", max_position_embeddings=positions)
    (windows,) = generate(model, window_size=None, max_new_tokens=positions - 14 - 12, **options).windows
    assert [window.span for window in windows] == CHUNKS
    assert sum(not window.kept for window in windows) == dropped


def test_the_overlap_reaches_the_windows_and_must_be_less_than_one():
    options = {"document_span": (4, 26), "window_size": 10, "max_new_tokens": 5, "tau_a": 9.0}
    spans = [window.span for window in run("qwen3", [HARD], window_overlap=4, **options).windows[0]]
    assert spans == [(4, 14), (10, 20), (16, 26)]
    with pytest.raises(ValueError, match="`window_overlap`"):
        run("qwen3", [HARD], window_overlap=10, **options)


def test_a_window_is_ranked_without_the_margins_that_are_nearer_to_its_neighbours():
    model, tokenizer = load("qwen3")
    options = {"document_span": (4, 26), "window_size": 10, "window_overlap": 4, "max_new_tokens": 5, "tau_a": 9.0}
    ids = encode(tokenizer, [HARD])["input_ids"][0]
    for window, own in zip(run("qwen3", [HARD], **options).windows[0], ((0, 8), (2, 8), (2, 10)), strict=True):
        tokens = torch.cat([ids[:4], ids[slice(*window.span)], ids[26:]])
        seen = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
        seen[14:, 4 : 4 + own[0]] = seen[14:, 4 + own[1] : 14] = False
        with torch.no_grad():
            logits = model(tokens[None], attention_mask=seen[None, None]).logits[0]
        assert window.loss == pytest.approx(float(torch.nn.functional.cross_entropy(logits[14:-1], tokens[15:])), 1e-3)
