"""What can be checked of an accelerator without one: no tensor is on the wrong device, and the host seldom waits."""

import json
import subprocess
import sys

from testbed import ROOT


def test_a_second_device_gives_the_tokens_of_the_cpu_with_few_reads_by_the_host():
    command = [sys.executable, ROOT / "tests" / "support" / "second_device.py", "qwen3", "qwen3_5", "gpt_oss"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    for name, cases in json.loads(done.stdout.splitlines()[-1]).items():
        assert all(case["same"] for case in cases.values()), (name, cases)
        assert cases["default"]["reads a step"] < 2, (name, cases)
        assert cases["static"]["reads a step"] < 2, (name, cases)
