"""What the server says of itself: in `/metrics`, in its own log, and by its audits."""

import pytest
from testbed import EASY, HARD, sums
from vllm_support import at_once, reference, wait_for

import hf_copt

pytestmark = pytest.mark.vllm


def growth(read, act):
    before = read()
    result = act()
    return result, [now - then for now, then in zip(read(), before, strict=True)]


def test_verdicts_scores_and_tokens_are_counted(server):
    def read():
        drafts = [server.metric("copt:drafts_total", accepted=accepted) for accepted in ("true", "false")]
        tokens = [server.metric("copt:tokens_total", **labels) for labels in ({}, {"phase": "thinking"})]
        return [*drafts, *tokens, server.metric("copt:score_sum", gate="kappa")]

    traces, grown = growth(read, lambda: [server.ask(question).choices[0].copt for question in (EASY, HARD)])
    totals = [sum(trace[name] for trace in traces) for name in ("total_tokens", "thinking_tokens", "kappa_a")]
    assert grown == pytest.approx([1, 1, *totals])


@pytest.mark.parametrize("stream", [False, True])
def test_a_whole_reply_is_timed_by_its_verdict(server, stream):
    def read():
        names = (f"copt:{name}_seconds_{part}" for part in ("count", "sum") for name in ("first_token", "reply"))
        return [server.metric(name, accepted="false", verdict="score") for name in names]

    _, (*counts, first_token, whole) = growth(read, lambda: list(server.ask(HARD, stream=stream)))
    assert counts == [1, 1]
    assert 0 < first_token <= whole


def test_a_draft_that_stands_for_want_of_budget_has_not_passed_and_is_logged_once(server):
    def read():
        return [server.metric("copt:drafts_total", accepted=accepted) for accepted in ("true", "false")]

    traces, grown = growth(read, lambda: [server.ask(HARD, max_tokens=70).choices[0].copt for _ in range(2)])
    assert [(trace["accepted"], trace["verdict"]) for trace in traces] == [(False, "budget")] * 2
    assert grown == [0, 2]
    assert server.log.read_text().count("A draft stood without passing its gate") == 1


def test_audits_equal_whole_thinking_change_no_reply_and_make_a_calibration(server, tmp_path):
    """Records of the other tests may come between these, so those are told by their drafts."""
    questions = [question for question, _ in sums(60, seed=5)]
    served, thought = reference(questions), reference(questions, draft=False)
    start = len(server.records())
    replies = at_once(lambda question: server.ask(question).choices[0], questions, clients=12)
    assert [choice.copt["raw_ids"] for choice in replies] == [trace.raw_ids for trace in served]
    wait_for(lambda: server.metric("vllm:num_requests_running") == 0 and len(server.records()) >= start + 60)

    whole = {(own.draft, other.answer, other.total_tokens) for own, other in zip(served, thought, strict=True)}
    records = server.records()
    sampled = [record for record in records[start:] if record["draft"] in {own.draft for own in served}]
    assert 10 < len(sampled) < 55
    assert {record["accepted"] for record in sampled} == {record["agrees"] for record in sampled} == {True, False}
    for record in sampled:
        assert record["sampled"] and (record["draft"], record["answer"], record["thought_steps"]) in whole
        assert record["agrees"] == (record["draft"].split()[-1] == record["answer"].split()[-1])
    assert not any(record["draft"] or record["answer"] for record in records if not record["sampled"])

    wait_for(lambda: server.metric("copt:audits_total") == sum(record["sampled"] for record in server.records()))
    accepted = [record["agrees"] for record in server.records() if record["sampled"] and record["accepted"]]
    assert server.metric("copt:audits_total", accepted="true", outcome="agrees") == sum(accepted)
    low, estimate, high = (server.metric("copt:overturned", bound=bound) for bound in ("low", "estimate", "high"))
    assert estimate == pytest.approx(1 - sum(accepted) / len(accepted))
    assert low - 1e-9 <= estimate < high

    log = tmp_path / "greedy.jsonl"
    lines = server.log.with_name("records.jsonl").read_text().splitlines(keepends=True)
    log.write_text("".join(line for line in lines[start:] if '"do_sample": false' in line))
    calibration = hf_copt.calibrate(log=log, out=tmp_path / "calibration.json", max_risk=0.3)
    assert calibration["tau_a"] > min(trace.score for trace in served)
