"""The clients of the manual's page on serving."""

import pytest
from manual import HOW_TO, follow
from testbed import HARD

pytestmark = pytest.mark.vllm


def test_the_clients_run_as_they_are_written(server):
    changes = {"http://localhost:8000": server.url, r"Is 391 a prime number\?": HARD, "=2048": "=160"}
    # The page leaves sampling to the server.
    changes[r"(completions|responses)\.create\("] = r"\1.create(temperature=0, "
    changes[r"messages\.create\("] = "messages.create(extra_body={'temperature': 0}, "
    names = follow(HOW_TO / "serve.md", server.model, changes)
    assert names["choice"].message.reasoning and not names["choice"].copt["accepted"]
    answers = names["choice"].message.content, names["response"].output_text, names["message"].content[-1].text
    assert all("the answer is" in answer for answer in answers)
