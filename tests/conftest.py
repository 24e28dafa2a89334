import gc

import pytest
import torch
from testbed import NAMES, toy_result

# The tiny models gain nothing from more threads, and test processes run side by side.
torch.set_num_threads(1)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Spare the garbage collector the million objects of the imports, which cost a third of a second each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def toy_confirm(monkeypatch):
    """Lets `confirm` work on the test-bed models, which know no boxes, and never repeat their drafts' results."""
    for module in ("core.rows.draft", "core.rows.setup", "evaluation.runs.thoughts"):
        monkeypatch.setattr(f"hf_copt.{module}.encode_result", toy_result)
    monkeypatch.setattr("hf_copt.core.rows.draft.OWN_RESULT", 0.0)
    monkeypatch.setattr("hf_copt.core.rows.questions.SPACING", 2)


@pytest.fixture(params=NAMES)
def name(request):
    """Each test-bed model's name in turn."""
    return request.param
