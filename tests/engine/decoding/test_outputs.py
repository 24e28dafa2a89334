"""`output_scores`, `output_logits`, and streaming a draft before its verdict."""

import pytest
import torch
from scripted import INF, Recorder, say
from testbed import EASY, HARD, SMOL, encode, load, run

import hf_copt

BOTH = {"output_scores": True, "output_logits": True}


def new_tokens(out):
    return out.sequences[:, -len(out.scores) :]


def test_scores_line_up_with_the_returned_tokens(name):
    model, tokenizer = load(name)
    out = run(name, [EASY, HARD], gate=lambda draft: draft.row, tau_a=0.5, **BOTH)
    width = encode(tokenizer, [HARD])["input_ids"].shape[1]
    assert len(out.scores) == len(out.logits) == out.sequences.shape[1] - width
    assert torch.equal(torch.stack(out.scores, 1).argmax(-1), new_tokens(out))
    logprobs = model.compute_transition_scores(out.sequences, out.logits, normalize_logits=True)
    draft, end = out.traces[0], int((new_tokens(out)[0] != tokenizer.pad_token_id).sum()) - 1
    assert float(logprobs[0, end - draft.draft_tokens : end].mean()) == pytest.approx(draft.draft_logprob, abs=1e-5)
    assert not logprobs[0, : end - draft.draft_tokens].any() and not logprobs[0, end + 1 :].any()
    # Once the draft is removed, thinking is what the model gives on the returned tokens.
    with torch.no_grad():
        expected = model(out.sequences[1:]).logits[0, -21:-1]
    torch.testing.assert_close(torch.stack(out.logits, 1)[1, -20:], expected, atol=2e-3, rtol=1e-3)


def test_every_sampled_token_was_possible_even_after_a_veto_or_without_its_leading_space():
    vetoed = say({"draft": "a", "thinking": "b</think>"}, gate="logprob", do_sample=True, top_k=1, **BOTH)
    assert vetoed.trace.answer == "."
    model, tokenizer = load(SMOL)
    options = {"custom_generate": "copt", "max_new_tokens": 3, "return_dict_in_generate": True, "do_sample": True}
    stripped = model.generate(**encode(tokenizer, ["Hi"]), **options, top_k=1, **BOTH)
    assert stripped.traces[0].raw_ids[2] != int(new_tokens(stripped)[0, 0])
    math = run("qwen3", [HARD], task_type="math", tau_a=-1.0, do_sample=True, top_k=1, **BOTH)
    for out in (vetoed.output, stripped, math):
        assert torch.stack(out.scores, 1).gather(2, new_tokens(out)[..., None]).isfinite().all()


@pytest.mark.parametrize(
    ("options", "early"),
    [
        ({"tau_a": INF}, True),
        ({"tau_a": -INF, "max_new_tokens": 14}, True),
        ({"tau_a": INF, "draft_max_new_tokens": 20}, False),
        ({"tau_a": INF, "stopping_criteria": [hf_copt.GenerationGuard()]}, False),
        ({"tau_a": 1e9}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:A draft would have been rejected")
def test_a_draft_that_nothing_can_reject_is_streamed_as_it_is_written(options, early):
    streamer, at_verdict = Recorder(), []

    def listener(event):
        if isinstance(event, hf_copt.VerdictEvent):
            at_verdict.append(len(streamer.puts) - 1)

    out = say({"draft": "\n\nmaybe"}, streamer=streamer, listener=listener, **options)
    assert at_verdict == [out.new.shape[1] - 1 if early else 0]
    assert torch.equal(streamer.tokens()[:, -out.new.shape[1] :], out.new)
    assert out.trace == say({"draft": "\n\nmaybe"}, **options).trace


def test_a_criterion_cuts_a_streamed_draft_where_it_would_cut_a_finished_one():
    def stop(ids, scores):
        return ids[:, -1] == ids[0, 1]  # the "u" of "user"

    replies = [say({"draft": "about"}, reject=False, stopping_criteria=[stop], streamer=s) for s in (None, Recorder())]
    assert [(out.trace.answer, out.trace.finish_reason) for out in replies] == [("abou", "stop")] * 2
