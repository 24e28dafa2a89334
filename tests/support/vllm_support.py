"""Real vLLM servers on the loopback interface, and what their replies should equal."""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property

import pytest
from testbed import EXIT_TEXT, MODELS, ROOT, run

CASES = [json.loads(line) for line in (MODELS / "cases.jsonl").read_text().splitlines()]
TINY = ("--max-model-len", "256", "--kv-cache-memory-bytes", "32M")
BY_TOTAL = ("--grader", "exact", "--answer-regex", r"answer is (\d+)")
START_SECONDS = 900
BAD_OPTIONS = [
    ({"tau_a": "high"}, "tau_a"),
    ({"tau_a": [1, 2]}, "copt_tau_a"),
    ({"tau": 1}, "Did you mean 'copt_tau_"),
    ({"preset": str(MODELS / "qwen3" / "config.json")}, "copt_preset"),
    ({"gate": "os:getcwd"}, "copt_gate"),
    ({"gate": "function"}, "copt_gate"),
    ({"step": "x"}, "copt_step"),
    ({"self_check_text": "Sure?"}, "copt_self_check_text"),
    ({"draft_max_new_tokens": -1}, "draft_max_new_tokens"),
    ({"ensure_answer": "no"}, "true or false"),
    ({"restart_think_text": "x" * 300}, "200 characters"),
    ({"end_of_thinking_text": "Hmm"}, "end_of_thinking_text"),
    ({"judge_after": -1}, "judge_after"),
    ({"enabled": False, "tau_a": 1}, "no effect"),
]


class Server:
    def __init__(self, port, log, process):
        from openai import OpenAI

        self.url, self.log, self.process = f"http://127.0.0.1:{port}", log, process
        self.client = OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)
        self.model = self.client.models.list().data[0].id

    @cached_property
    def anthropic(self):
        from anthropic import Anthropic

        return Anthropic(base_url=self.url, api_key="unused", max_retries=0)

    def records(self):
        """Those of `--log`, if it names `records.jsonl` in the server's folder."""
        lines = self.log.with_name("records.jsonl").read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def ask(self, question, copt=None, extra=None, **request):
        """A greedy chat completion. `copt` has options without their prefix; `extra` has vLLM's own fields."""
        xargs = {f"copt_{name}": value for name, value in (copt or {}).items()}
        return self.client.chat.completions.create(
            model=self.model,
            messages=[{"role": "user", "content": question}],
            extra_body={"vllm_xargs": xargs, "return_token_ids": True, **(extra or {})},
            **{"temperature": 0, "max_tokens": 160} | request,
        )

    def recorded(self, case, **options):
        own = case["options"] | {"ensure_answer": False} | options
        return self.ask(case["question"], own, max_tokens=own.pop("max_new_tokens")).choices[0].copt

    def open(self, path, body):
        headers = {"Content-Type": "application/json"}
        return urllib.request.urlopen(urllib.request.Request(self.url + path, json.dumps(body).encode(), headers))

    def post(self, path, body):
        try:
            with self.open(path, body) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        with urllib.request.urlopen(self.url + "/metrics") as response:
            families = list(text_string_to_metric_families(response.read().decode()))
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def held(self):
        """How many jobs and requests each worker of the first replica holds."""
        return list(map(int, self.post("/collective_rpc", {"method": "copt_free", "args": [[]]})[1]["results"]))


@contextmanager
def serving(folder, model, *flags, **variables):
    """Start `scripts/serve-cpu`. The development routes are on, so that a test can ask the workers what they hold."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [ROOT / "scripts" / "serve-cpu", model, "--port", str(port), *flags],
            stdout=output,
            stderr=output,
            env=os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | variables,
            start_new_session=True,
        )
    try:
        wait_for(lambda: process.poll() is not None or _is_up(port), START_SECONDS)
        assert process.poll() is None, log.read_text()[-6000:]
        yield Server(port, log, process)
    finally:
        if process.poll() is None:
            process.terminate()
            try:
                process.wait(60)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)


def _is_up(port):
    try:
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).status == 200
    except OSError:
        return False


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.2)


def at_once(function, items, clients=32):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(function, items))


def reference(questions, **options):
    """The traces of `generate` on the test bed's qwen3, with a server's defaults."""
    return run("qwen3", questions, **{"show_draft": "never", "early_exit_text": EXIT_TEXT} | options).traces


def close(value):
    return value if value is None else pytest.approx(value, rel=5e-3, abs=3e-4)


def cases_of(name):
    return [case for case in CASES if case["model"] == name]


def assert_as_recorded(case, trace):
    """The draft, its score and its verdict. `trace` is a dict."""
    steps = trace["draft_steps"]
    assert trace["raw_ids"][:steps] == case["raw_ids"][:steps]
    assert trace["kappa_a"] == close(case["kappa_a"])
    assert trace["accepted"] == (steps == len(case["raw_ids"]))


def assert_same_trace(got, want, ignored=()):
    """`got` is a `copt` object or a trace as a dict; `want` is a trace from `generate`."""
    expected = {name: value for name, value in want.to_dict().items() if name in got}
    assert "raw_ids" in expected
    for name in ("kappa_a", "score", "draft_logprob"):
        expected[name] = close(expected[name])
    expected["scores"] = {gate: close(score) for gate, score in want.scores.items()}
    for name in {"readiness", "running_scores", "confirmations"} & got.keys():
        expected[name] = [[at, close(value)] for at, value in expected[name]]
    assert got == expected | {name: got[name] for name in ignored}
