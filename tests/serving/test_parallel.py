"""Two tensor ranks, and two replicas. The server's own threshold holds a share; the recorded cases bring theirs."""

import os
import signal
from itertools import cycle, islice

import pytest
from testbed import EASY, HARD, MODELS, sums
from vllm_support import TINY, assert_as_recorded, at_once, cases_of, serving, wait_for

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("flag", ["--tensor-parallel-size", "--data-parallel-size"])
def test_scores_equal_the_recorded_ones_and_a_signal_to_every_process_loses_no_reply(tmp_path, flag):
    cases = list(islice(cycle(cases_of("qwen2")), 32))
    with serving(tmp_path, MODELS / "qwen2", *TINY, flag, "2", "--think-share", "0.25") as server:
        assert_as_recorded(cases[0], server.recorded(cases[0]))
        traces = at_once(lambda case: server.recorded(case, max_thinking_tokens=8), cases)
        for case, trace in zip(cases, traces, strict=True):
            assert_as_recorded(case, trace)
        # With replicas there are two API processes too, whose counts must add up.
        assert server.metric("copt:drafts_total") == 1 + len(cases)
        if flag == "--data-parallel-size":
            assert all(server.metric("vllm:generation_tokens_total", engine=rank) > 100 for rank in "01")
        else:
            server.ask(EASY, n=128, max_tokens=1, temperature=1)  # none of these may move the share
            asked = at_once(lambda pair: server.ask(pair[0], {"max_thinking_tokens": 1}).choices[0].copt, sums(48))
            assert 8 <= sum(not trace["accepted"] for trace in asked) <= 16
        wait_for(lambda: set(server.held()) == {0})

        # systemd stops a service so. The reply has still to send the engine its thinking and its answer.
        options = {"tau_a": "-inf", "max_thinking_tokens": 8, "return_draft": True}
        whole, stream = server.ask(HARD, options).choices[0], server.ask(HARD, options, stream=True)
        next(stream)
        os.killpg(server.process.pid, signal.SIGTERM)
        assert list(stream)[-1].choices[0].copt["raw_ids"] == whole.copt["raw_ids"]
        assert server.process.wait(120) == 0
        assert "force killing" not in server.log.read_text()
