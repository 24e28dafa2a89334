import pytest

from hf_copt.backends.on_transformers import TransformersBackend


@pytest.fixture
def calls(monkeypatch):
    """The number of prompts of each call of the back end, and its `calls.traces` and `calls.options`.

    A function in `calls.before` runs first.
    """

    class Calls(list):
        before = None

    seen, original = Calls(), TransformersBackend.run
    seen.traces, seen.options = [], []

    def run(self, prompts, options, role="reply"):
        prompts = list(prompts)
        seen.append(len(prompts))
        seen.options.append(options)
        if seen.before:
            seen.before()
        traces = dict(original(self, prompts, options, role))
        seen.traces.append([traces[index] for index in range(len(prompts))])
        return iter(traces.items())

    monkeypatch.setattr(TransformersBackend, "run", run)
    return seen
