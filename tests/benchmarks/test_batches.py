"""The benchmarks of many prompts. They check by themselves that every reply takes its recorded steps."""

import hf_copt

SMALL = {"random_weights": True, "dtype": "float32", "device": "cpu", "shorten": 64, "batch_size": 2}


def test_every_method_is_timed_on_the_same_replies():
    report = hf_copt.bench("dense", mode="batches", prompts=5, tau_a=0.1, **SMALL)
    rivals = {"fixed_batches", "stock_pipeline", "stock_generate_batch", "always_thinking", "no_cpu_kernels"}
    assert set(report["copt_over"]) == rivals
    assert 0 < report["settings"]["share_that_thinks"] < 1


def test_a_slot_idles_about_once_for_each_reply():
    report = hf_copt.bench("dense", mode="growth", prompts=8, tau_a=float("inf"), **SMALL | {"shorten": 32})
    assert 0.02 < report["slots"]["idle_while_prompts_wait"] <= 1 / 6  # no draft takes fewer steps
