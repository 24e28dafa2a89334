import pytest
import torch
from testbed import NAMES

# The tiny models gain nothing from more threads, and test processes run side by side.
torch.set_num_threads(1)


@pytest.fixture(params=NAMES)
def name(request):
    """Each test-bed model's name in turn."""
    return request.param
