import shutil

import pytest
import torch
from testbed import load
from torch import nn

from hf_copt.engine.decoding import soft_inputs
from hf_copt.engine.model import cpu_kernels as kernels
from hf_copt.engine.model.runner import ModelRunner


@pytest.fixture(autouse=True)
def as_on_any_cpu_that_needs_them(monkeypatch):
    monkeypatch.setattr(soft_inputs, "tiling_pays", lambda: True)
    monkeypatch.setattr(kernels, "is_emulated", lambda dtype: dtype != torch.float32)
    monkeypatch.setattr(kernels, "WIDENED_WEIGHTS", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (4, 1), (4, 5), (1, 600), (0,)])
@pytest.mark.parametrize(("tiling", "onednn"), [(True, True), (True, False), (False, True)])
@torch.no_grad()
def test_a_quickened_linear_layer_equals_its_own_forward(monkeypatch, dtype, bias, shape, tiling, onednn):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(kernels, "tiling_pays", lambda: tiling)
    monkeypatch.setattr(kernels, "_onednn_pays", lambda: onednn)
    monkeypatch.setattr(kernels, "streaming_method", lambda dtype: None)
    layer = nn.Linear(128, 576, bias, dtype=dtype)
    hidden = torch.randn(*shape, 200, dtype=dtype)[..., :128]  # a slice, as fused projections give
    stand_in = kernels.with_fast_forward(layer)
    assert stand_in is not layer
    assert stand_in.weight is layer.weight
    torch.testing.assert_close(
        stand_in(hidden), layer(hidden), atol=1e-5 if dtype == torch.float32 else 1e-2, rtol=1e-2
    )


@pytest.fixture(
    params=[
        (torch.float32, kernels.FLOAT32),
        (torch.bfloat16, kernels.WIDENED_BFLOAT16),
        (torch.bfloat16, kernels.NATIVE_BFLOAT16),
        (torch.bfloat16, None),
    ],
    ids=["float32", "widened", "native", "not built"],
)
def dtype(request, monkeypatch):
    """A dtype whose products take one method of the C kernel."""
    dtype, method = request.param
    native = method in (kernels.NATIVE_BFLOAT16, None)
    if not (torch.cpu._is_avx512_bf16_supported() if native else torch.cpu._is_avx2_supported()):
        pytest.skip("this processor lacks the instructions")
    if method is not None:
        if not shutil.which("gcc"):
            pytest.skip("there is no compiler")
        assert kernels.streaming_method(dtype) is not None, "pip did not build streamed_linear.c"
    monkeypatch.setattr(kernels, "is_emulated", lambda _: method == kernels.WIDENED_BFLOAT16)
    monkeypatch.setattr(kernels, "streaming_method", lambda _: method)
    return dtype


@pytest.mark.parametrize(("inputs", "outputs", "bias"), [(128, 576, False), (96, 700, True), (130, 577, True)])
@torch.no_grad()
def test_the_streamed_product_is_the_rounded_exact_one(dtype, inputs, outputs, bias):
    layer = nn.Linear(inputs, outputs, bias, dtype=dtype)
    stand_in = kernels.with_fast_forward(layer)
    atol = 1e-2 if outputs % 4 else 1e-5  # such a shape is left to torch, which may round before it adds the bias
    for shape in [(0,), *((1, tokens) for tokens in range(1, 14)), (5, 5), (48,), (7, 7)]:
        hidden = torch.randn(*shape, 200, dtype=dtype)[..., :inputs]
        exact = nn.functional.linear(hidden.double(), *(part.double() for part in layer.parameters()))
        torch.testing.assert_close(stand_in(hidden).double(), exact, atol=atol, rtol=torch.finfo(dtype).eps / 2)
    for wrong in (torch.randn(1, inputs, dtype=torch.float64), torch.randn(1, inputs - 1, dtype=dtype)):
        with pytest.raises(RuntimeError):
            stand_in(wrong)


@torch.no_grad()
def test_the_streamed_product_keeps_nan_and_infinity_to_their_tokens(dtype):
    layer, hidden = nn.Linear(128, 576, dtype=dtype), torch.ones(3, 128, dtype=dtype)
    hidden[0, 5], hidden[2, 6] = torch.nan, torch.inf
    layer.weight.fill_(-0.5)
    torch.testing.assert_close(kernels.with_fast_forward(layer)(hidden), layer(hidden), equal_nan=True)


def test_a_library_that_cannot_be_loaded_counts_as_absent(tmp_path, monkeypatch):
    find, built = kernels._streaming_library.__wrapped__, kernels._streaming_library()
    monkeypatch.setattr(kernels, "__file__", str(tmp_path / "cpu_kernels.py"))
    (tmp_path / "streamed_linear.darwin.so").write_bytes(b"\xcf\xfa\xed\xfe" + bytes(4096))
    (tmp_path / "streamed_linear.empty.so").touch()
    (tmp_path / "streamed_linear.lacks-the-functions.so").symlink_to(torch._C.__file__)
    assert find() is None
    if built is not None:
        (tmp_path / "streamed_linear.own.so").symlink_to(built._name)
        assert find().methods() == built.methods()


@pytest.mark.parametrize("variable", ["HF_COPT_CUSTOM_ATTENTION", "HF_COPT_CPU_KERNELS"])
def test_the_kernels_can_be_switched_off(variable, monkeypatch):
    monkeypatch.setattr(kernels, "_linear", lambda module: module.forward)
    model, _ = load("qwen3")
    assert ModelRunner(model, synced=False, compiled=False).model_view.lm_head is not model.lm_head
    monkeypatch.setenv(variable, "0")
    assert ModelRunner(model, synced=False, compiled=False).model_view.lm_head is model.lm_head


def test_a_layer_with_a_hook_is_left_alone():
    layer = nn.Linear(128, 576)
    layer.register_forward_hook(lambda *_: None)
    assert kernels.with_fast_forward(layer) is layer


def test_the_soft_embedding_product_covers_an_odd_vocabulary():
    probabilities, table = torch.rand(3, 101), torch.randn(101, 8)
    torch.testing.assert_close(soft_inputs._mix(probabilities, table), probabilities @ table)
