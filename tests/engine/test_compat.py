"""transformers' private names, and copies to a device."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from testbed import load

from hf_copt.engine import compat


def test_each_private_name_exists():
    model, _ = load("gpt_oss")
    prepared = type(model.generation_config)(eos_token_id=1, pad_token_id=0)
    model._prepare_special_tokens(prepared)
    owners = {"model": model, "config": model.config, "generation_config": prepared}
    used = re.findall(r"\b(model|config|generation_config)\.(_\w+)", Path(compat.__file__).read_text())
    assert len(used) >= 10
    assert [name for owner, name in used if not hasattr(owners[owner], name)] == []


@pytest.mark.parametrize(("device", "waits"), [("cuda", False), ("mps", True), ("xpu", True)])
def test_only_cuda_is_trusted_with_a_temporary_tensor(device, waits):
    with mock.patch.object(torch.Tensor, "to") as to:
        compat.to_device([1], torch.device(device))
    assert to.call_args.kwargs == {"non_blocking": not waits}
