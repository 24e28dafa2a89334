import pytest

from hf_copt.backends.on_transformers import TransformersBackend


@pytest.fixture
def calls(monkeypatch):
    """The batch size of each call of `generate`, and its `calls.traces`. A function in `calls.before` runs first."""

    class Calls(list):
        before = None

    seen, original = Calls(), TransformersBackend.traces
    seen.traces = []

    def traces(self, inputs, **options):
        seen.append(len(inputs["input_ids"]))
        if seen.before:
            seen.before()
        seen.traces.append(original(self, inputs, **options))
        return seen.traces[-1]

    monkeypatch.setattr(TransformersBackend, "traces", traces)
    return seen
