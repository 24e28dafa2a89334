"""One real server for this folder: with the worker extension, audits, a prefix cache, and too little cache for 32."""

import json
import shutil

import pytest
from testbed import EXIT_TEXT, MODELS
from vllm_support import BY_TOTAL, serving

FLAGS = (
    *("--tau-a", "0.01", "--tau-r", "0.003", "--max-model-len", "256", "--kv-cache-memory-bytes", "1536K"),
    *("--max-num-batched-tokens", "96"),  # so few that replays are split
    "--enable-prompt-tokens-details",
    *("--scheduling-policy", "priority", "--max-num-queued-reqs", "136", "--sse-keep-alive-interval", "1"),
    *("--audit", "0.5", *BY_TOTAL, "--early-exit-text", json.dumps(EXIT_TEXT)),
)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The last test of `test_under_load.py` ends it. Only the template of its flag shows that the model thinks."""
    folder, template = tmp_path_factory.mktemp("server"), MODELS / "qwen3" / "chat_template.jinja"
    model = shutil.copytree(MODELS / "qwen3", folder / "qwen3")
    (model / template.name).write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    with serving(folder, model, *FLAGS, "--chat-template", template, "--log", folder / "records.jsonl") as own:
        yield own
