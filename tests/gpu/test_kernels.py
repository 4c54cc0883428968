"""The NVFP4 kernels against plain PyTorch. This file needs only torch, Triton and pytest."""

import pytest
import torch

from postrain.nvfp4.groups import Groups
from postrain.nvfp4.ops import grouped_linear
from tests.support.kernels import (
    COUNTS,
    check_all_adapted_products,
    check_decoding,
    check_fp8_products,
    check_lora,
    check_products,
    random_weight,
)

pytestmark = pytest.mark.gpu
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])


@pytest.fixture(params=["fused", "decoded"])
def path(request, monkeypatch):
    """Multiplies from the packed bytes, or decodes first, whatever the number of rows."""
    monkeypatch.setattr("postrain.nvfp4.gpu.FUSED_MAX_ROWS", 1000 if request.param == "fused" else 0)


def decode_two_experts_at_a_time(monkeypatch, height, width):
    monkeypatch.setattr("postrain.nvfp4.gpu.GPU_BUFFER_VALUES", 4 * height * width)


def test_decoding_is_exact():
    check_decoding("cuda")


@DTYPES
def test_packed_products_match(path, monkeypatch, dtype):
    decode_two_experts_at_a_time(monkeypatch, 72, 96)
    check_products("cuda", dtype, packed=True, height=72, width=96)


@pytest.mark.parametrize(("height", "width"), [(296, 400), (1536, 2048), (4096, 6144)])
def test_large_packed_products_match(path, monkeypatch, height, width):
    """The last two are Qwen3-30B's and GLM-5.2's. They take long enough for a race between the streams to show."""
    decode_two_experts_at_a_time(monkeypatch, height, width)
    check_products("cuda", torch.bfloat16, packed=True, height=height, width=width)
    if height < 1000:  # float32 has no tensor cores
        check_products("cuda", torch.float32, packed=True, height=height, width=width)


@DTYPES
def test_plain_products_match(dtype):
    check_products("cuda", dtype, packed=False)
    check_products("cuda", dtype, packed=False, height=296, width=400)


@DTYPES
@pytest.mark.parametrize("shared", [False, True], ids=["per_expert", "shared"])
def test_lora_and_its_gradients_match(dtype, shared):
    check_lora("cuda", dtype, shared)


@DTYPES
def test_packed_weights_with_their_adapters_match(path, monkeypatch, dtype):
    decode_two_experts_at_a_time(monkeypatch, 72, 96)
    check_all_adapted_products("cuda", dtype, packed=True)


@DTYPES
def test_plain_weights_with_their_adapters_match(dtype):
    check_all_adapted_products("cuda", dtype, packed=False)


@DTYPES
def test_fp8_weights_with_their_adapters_match(monkeypatch, dtype):
    monkeypatch.setattr("postrain.nvfp4.fp8.HEAD_STRETCH_VALUES", 96 * 32)
    check_fp8_products("cuda", dtype)


def test_no_product_waits_for_the_device(path, monkeypatch):
    decode_two_experts_at_a_time(monkeypatch, 16, 32)
    weight = random_weight(len(COUNTS), 16, 32, "cuda")
    x = torch.randn(sum(COUNTS), 32).to("cuda", torch.bfloat16).requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        grouped_linear(x, weight, Groups(COUNTS)).sum().backward()
        with pytest.raises(RuntimeError, match="synchronizing"):
            x.grad.cpu()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.any()
