"""`generate_vllm` on engines in this process, for each family of the test models."""

import gc
import json
import math
import os
import shutil
from contextlib import contextmanager
from importlib.metadata import requires, version

import pytest
from packaging.requirements import Requirement
from testbed import EASY, EXIT_TEXT, HARD, MIXED, MODELS, NAMES, ROOT, SMOL, load, run, sums
from vllm_support import assert_as_recorded, assert_same_trace, cases_of, close

import hf_copt
from hf_copt.backends.on_vllm import VllmBackend
from hf_copt.common.prompting import prompt_ids
from hf_copt.core.formats.vocabulary import Vocabulary
from hf_copt.core.rows import draft
from hf_copt.serving import offline
from hf_copt.serving.worker import prefix_cache
from hf_copt.serving.worker.support import EXTENSION

pytestmark = pytest.mark.vllm

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
ENGINE = {"enforce_eager": True, "max_model_len": 256, "max_num_seqs": 32, "block_size": 32}
ENGINE |= {"kv_cache_memory_bytes": 32 << 20, "enable_prefix_caching": True}


@contextmanager
def engine(folder, **arguments):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    try:
        yield LLM(str(folder), dtype="float32", worker_extension_cls=EXTENSION, **ENGINE | arguments)
    finally:
        cleanup_dist_env_and_memory()
        gc.collect()


def untied_gpt_oss(folder):
    """vLLM takes every gpt-oss to have its own output table, and wants two settings that have defaults."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(MODELS / "gpt_oss", folder, dirs_exist_ok=True)
    weights, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, folder / "model.safetensors")
    config["rope_parameters"] |= {"beta_fast": 32.0, "beta_slow": 1.0}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    return folder


def traces(llm, questions, max_new_tokens=160, sampling=None, **options):
    from vllm import SamplingParams

    chats = [[{"role": "user", "content": question}] for question in questions]
    params = SamplingParams(**{"temperature": 0, "max_tokens": max_new_tokens, **(sampling or {})})
    return hf_copt.generate_vllm(llm, chats, params, **options)


def check_recorded(llm, cases, **options):
    """Returns, for each case that thinks, whether all its tokens are the recorded ones."""
    from vllm import SamplingParams

    service, jobs = offline.service_of(llm), []
    for case in cases:
        own = case["options"] | {"ensure_answer": False} | options
        params = SamplingParams(temperature=0, max_tokens=own.pop("max_new_tokens"))
        prompt = prompt_ids(service.vocabulary, [{"role": "user", "content": case["question"]}], {})
        jobs += service.jobs(prompt, params, service.config(own))
    pairs = list(zip(cases, offline.run_jobs(llm, jobs), strict=True))
    for case, trace in pairs:
        assert_as_recorded(case, trace.to_dict())
    return [trace.raw_ids == case["raw_ids"] for case, trace in pairs if not trace.accepted]


def on_families(*names):
    return pytest.mark.parametrize("family", names, indirect=True)


class TestFamilies:
    """These share an engine for each family. A process can hold only one at a time."""

    @pytest.fixture(scope="class")
    @classmethod
    def family(cls, request, tmp_path_factory):
        name = request.param
        with engine(untied_gpt_oss(tmp_path_factory.mktemp(name)) if name == "gpt_oss" else MODELS / name) as llm:
            yield name, llm
            assert llm.collective_rpc("copt_free", args=([],)) == [0]

    @on_families(*NAMES)
    def test_the_scores_are_the_recorded_ones(self, family):
        name, llm = family
        same = check_recorded(llm, cases_of(name), show_draft="adaptive")
        print(f"{name}, adaptive: {sum(same)} of {len(same)} rows that think have the recorded tokens")
        assert sum(same) >= len(same) // 3

    @on_families("qwen3")
    def test_a_prompt_is_read_when_a_slot_frees_and_a_row_is_reported_when_it_finishes(self, family):
        backend, log = VllmBackend(family[1], {}), []

        def prompts():
            for question in (HARD, EASY, EASY):
                log.append("read")
                yield backend.prompt_ids([{"role": "user", "content": question}])

        options = {"draft": False, "max_new_tokens": 160, "do_sample": False}
        events, finished = [], {}
        for index, trace in backend.run(prompts(), options | {"max_running_rows": 2, "on_event": events.append}):
            assert events[-1] == hf_copt.TraceEvent(index, trace)
            log.append(index)
            finished[index] = trace.raw_ids
        assert log[:4] == ["read", "read", 1, "read"]
        want = run("qwen3", [HARD, EASY, EASY], draft=False, tau_a=None, tau_r=None).traces
        assert finished == {index: trace.raw_ids for index, trace in enumerate(want)}

    @on_families(*NAMES)
    def test_side_passes_and_hedges_leave_the_tokens_of_generate_alone_and_in_a_batch(self, family):
        name, llm = family
        savings = {"hedge": True, "early_exit": math.inf, "early_exit_text": EXIT_TEXT}
        want = run(name, MIXED, show_draft="never").traces
        thinker = min((row for row, own in enumerate(want) if not own.accepted), key=lambda row: want[row].total_tokens)
        batch, alone = traces(llm, MIXED, tau_a=0.01, **savings), traces(llm, [MIXED[thinker]], tau_a=0.01, **savings)
        for got, plain in zip([*batch, *alone], [*want, want[thinker]], strict=True):
            assert_same_trace(
                got.to_dict(), plain, ("readiness", "side_tokens", "hedged_tokens", "dropped_tokens", "steps")
            )
            assert got.dropped_tokens if got.accepted else got.hedged_tokens >= got.draft_tokens
        # A format whose tool calls have a channel of their own is never asked.
        assert all(any(own.readiness for own in group) for group in (batch, alone)) or name == "gpt_oss"

    @on_families("qwen3")
    @pytest.mark.parametrize(
        "options",
        [
            {"preset": "fast", "gate": "entropy", "tau_a": -1.0, "early_exit": 0.0, "give_up": math.inf},
            {"judge_after": 3, "tau_a": math.inf},
            {"show_draft": "adaptive", "tau_a": -1.0, "tau_r": -9.0, "early_exit": math.inf, "max_thinking_tokens": 20},
        ],
        ids=["fast", "judge_after", "adaptive"],
    )
    def test_savings_that_use_the_worker_give_what_generate_gives(self, family, options, monkeypatch):
        monkeypatch.setattr(draft, "GIVE_UP_FROM", 2)
        monkeypatch.setattr(draft, "GIVE_UP_EVERY", 2)
        options = {"show_draft": "never", "early_exit_text": EXIT_TEXT} | options
        (got,), (want,) = traces(family[1], [HARD], **options), run("qwen3", [HARD], **options).traces
        assert_same_trace(got.to_dict(), want, ("hedged_tokens", "steps", "kappa_r"))

    @on_families("qwen3")
    @pytest.mark.parametrize("confirm", [0.0, 1.0])
    def test_a_confirmation_is_that_of_generate(self, family, confirm, toy_confirm):
        options = {"gate": "logprob", "tau_a": -1.0, "early_exit_text": EXIT_TEXT, "confirm": confirm}
        (got,), (want,) = traces(family[1], [HARD], hedge=True, **options), run("qwen3", [HARD], **options).traces
        assert_same_trace(got.to_dict(), want, ("hedged_tokens", "steps"))
        assert got.confirmations and got.confirmed == (confirm == 0)

    @on_families("qwen3")
    def test_side_passes_and_hedges_disturb_neither_a_seed_nor_a_penalty(self, family):
        sampling = {"temperature": 1.5, "seed": 3, "frequency_penalty": 1.0, "logprobs": 0}
        options = {"gate": "logprob", "tau_a": -1.0, "early_exit_text": EXIT_TEXT, "max_thinking_tokens": 30}
        (plain,) = traces(family[1], [HARD], 120, sampling, **options)
        (got,) = traces(family[1], [HARD], 120, sampling, hedge=True, early_exit=math.inf, **options)
        assert got.raw_ids == plain.raw_ids and got.readiness and got.hedged_tokens

    @on_families("qwen3")
    def test_forced_tokens_are_no_doubt_and_kappa_stays_raw(self, family):
        from vllm.sampling_params import StructuredOutputsParams

        options = {"gate": "entropy", "record_gates": ["kappa"]}
        allowed = {"allowed_token_ids": family[1].get_tokenizer().encode(" 8"), "stop": ["8 8 8"]}
        for constraint in ({"structured_outputs": StructuredOutputsParams(choice=[" 8 8 8"])}, allowed):
            (got,) = traces(family[1], [EASY], 60, constraint, **options)
            assert got.accepted and [got.scores["logprob"], got.score] == [close(0), close(0)]
        only = {"prefix_allowed_tokens_fn": lambda *_: allowed["allowed_token_ids"], "stop_strings": allowed["stop"]}
        assert got.kappa_a == close(
            run("qwen3", [EASY], tokenizer=load("qwen3")[1], **options, **only).traces[0].kappa_a
        )

    @on_families("qwen3")
    def test_the_worker_holds_no_more_states_than_it_has_room_for(self, family, monkeypatch):
        from hf_copt.serving.worker.tap import Tap

        llm, peaks, read = family[1], [], Tap.read

        def counting(tap, hidden):
            read(tap, hidden)
            storages = [state.untyped_storage() for held in tap._states.values() for state in held.values()]
            peaks.append(sum(storage.nbytes() for storage in storages) / hidden[0].nbytes)

        monkeypatch.setattr(Tap, "read", counting)
        monkeypatch.setattr(offline.service_of(llm), "max_states", 8)
        capped = traces(llm, MIXED, draft_max_new_tokens=3, max_thinking_tokens=1)
        assert {trace.verdict for trace in capped} == {"cap"} and 4 < max(peaks) <= 8
        with pytest.raises(ValueError, match="room for drafts of 7 tokens"):
            traces(llm, [EASY])

    @on_families("qwen3")
    def test_an_error_leaves_the_engine_clean_and_the_start_up_check_finds_faults(self, family, monkeypatch):
        from hf_copt.serving.worker.softening import SoftEmbedder

        llm = family[1]

        def fails_its_check(cause):
            offline._services.clear()
            with pytest.raises(ValueError, match=f"{cause}.*public interfaces"):
                traces(llm, [EASY])
            monkeypatch.undo()

        with pytest.raises(ZeroDivisionError):
            traces(llm, [EASY, HARD], gate=lambda draft: 1 / 0, record_gates=["kappa"], hedge=True)
        assert not llm.llm_engine.has_unfinished_requests()
        assert llm.collective_rpc("copt_free", args=([],)) == [0]
        with pytest.raises(ValueError, match="Did you mean 'tau_a'"):
            traces(llm, [EASY], tau_aa=1)

        monkeypatch.setattr(prefix_cache, "worker_args_of", lambda params: {})
        fails_its_check("reached another request")
        mix = SoftEmbedder._mix
        monkeypatch.setattr(SoftEmbedder, "_mix", lambda self, probabilities: mix(self, probabilities.roll(1, 1)))
        fails_its_check("hard embeddings")

        options = {"gate": lambda draft: -min(draft.logprobs), "record_gates": ["kappa"]}
        (got,) = traces(llm, [HARD], **options)
        assert_same_trace(got.to_dict(), run("qwen3", [HARD], tau_a=0.5, **options).traces[0])


def test_vllm_s_own_tokenizer_for_mistral_is_read(tmp_path):
    import mistral_common
    from transformers import MistralConfig
    from vllm.tokenizers import get_tokenizer

    shutil.copy(f"{mistral_common.__path__[0]}/data/tekken_240911.json", tmp_path / "tekken.json")
    MistralConfig(vocab_size=131072).save_pretrained(tmp_path)
    (tmp_path / "consolidated.safetensors").touch()
    tokenizer, chat = get_tokenizer(str(tmp_path)), [{"role": "user", "content": "Hi"}]
    vocabulary = Vocabulary(tokenizer)
    assert type(tokenizer).__name__ == "MistralTokenizer"
    assert prompt_ids(vocabulary, chat, {}) == tokenizer.apply_chat_template(chat)
    assert vocabulary.follow_up("Sure?") == "</s>[INST]Sure?[/INST]"


def test_the_releases_that_vllm_pins_fit_our_requirements_and_constraints():
    ours = [*requires("hf-copt"), *(ROOT / "constraints.txt").read_text().splitlines()]
    ours = [Requirement(line) for line in ours if not line.startswith("#")]
    ours = [own for own in ours if own.marker is None or own.marker.evaluate({"extra": "vllm"})]
    theirs = map(Requirement, [*requires("vllm"), f"vllm=={version('vllm')}"])
    pins = {own.name: part.version for own in theirs for part in own.specifier if part.operator == "=="}
    assert "torch" in pins
    assert [own for own in ours if own.name in pins and pins[own.name] not in own.specifier] == []


def test_evaluate_and_calibrate_give_what_they_give_on_transformers(tmp_path):
    from vllm.distributed import cleanup_dist_env_and_memory

    data = [{"question": question, "answer": total} for question, total in sums(6, seed=3)]
    options = {"methods": ["never", "budget"], "grader": "exact", "max_new_tokens": 160, "progress": False}
    options |= {"show_draft": "never", "dtype": "float32"}
    backends = {"stock": {"device": "cpu"}, "vllm": {"backend": "vllm", "engine_args": ENGINE}}
    rows, thresholds = {}, {}
    for name, backend in backends.items():
        hf_copt.evaluate(MODELS / "qwen3", data, tmp_path / name, **options, **backend)
        rows[name] = [json.loads(line) for line in (tmp_path / name / "results.jsonl").read_text().splitlines()]
        thresholds[name] = hf_copt.calibrate(run=tmp_path / name, out=tmp_path / f"{name}.json", think_share=0.5)
    cleanup_dist_env_and_memory()
    for got, want in zip(rows["vllm"], rows["stock"], strict=True):
        assert got["scores"] == {gate: close(score) for gate, score in want["scores"].items()}
        for method, attempt in want["attempts"].items():
            assert all(got["attempts"][method][key] == attempt[key] for key in ("text", "tokens", "correct"))
    assert thresholds["vllm"]["tau_a"] == close(thresholds["stock"]["tau_a"])
    with pytest.raises(ValueError, match="backend was 'vllm'"):
        hf_copt.evaluate(MODELS / "qwen3", data, tmp_path / "vllm", **options)


def test_a_real_model_gives_the_recorded_scores():
    with engine(SMOL, kv_cache_memory_bytes=128 << 20) as llm:
        check_recorded(llm, cases_of(SMOL), max_new_tokens=36)
