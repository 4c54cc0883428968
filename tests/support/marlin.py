"""Checks of Marlin's layout against the checkpoint's, on tensors that vLLM's own preparation made."""

from types import SimpleNamespace
from unittest.mock import patch

import torch

from postrain.nvfp4.codec import Packed
from postrain.nvfp4.groups import Groups
from postrain.nvfp4.marlin import MarlinPacked
from postrain.nvfp4.ops import grouped_linear
from tests.support.kernels import assert_near, decoded

COUNTS = [3, 0, 70]
# The hidden and the intermediate size. vLLM pads the latter to 64, or to 128 if the former is no multiple of 128.
SIZES = {"whole": (128, 64), "padded": (128, 80), "padded_to_128": (64, 48)}


def random_stack(height, width, largest=448):
    """Has every code, and every block scale from 2**-6 to `largest` that its size has room for, and zero."""
    most = torch.tensor(largest).to(torch.float8_e4m3fn).view(torch.uint8).item()
    bits = torch.randint(8, most + 1, (len(COUNTS), height, width // 16), dtype=torch.uint8)
    bits[:, 1, 0] = 0
    bits[:, 2, 0] = most
    codes = torch.randint(256, (len(COUNTS), height, width // 2), dtype=torch.uint8)
    return Packed(codes, bits.view(torch.float8_e4m3fn), torch.rand(len(COUNTS)) / 100 + 0.001)


def random_layer(hidden, intermediate, largest=448, small_scales=False):
    """Returns gate above up, and down. `small_scales` adds every subnormal block scale, and a negative one."""
    torch.manual_seed(0)
    stacks = random_stack(2 * intermediate, hidden, largest), random_stack(hidden, intermediate, largest)
    if small_scales:
        for stack in stacks:
            stack.block_scales.view(torch.uint8)[2, -7:, -1] = torch.arange(1, 8)
            stack.block_scales.view(torch.uint8)[0, 5, 1] = 0xB9
    return stacks


def reference_repack(b_q_weight, size_k, size_n, num_bits):
    """Does what vLLM's CUDA operator does, by the reference that vLLM tests that operator against."""
    from vllm.model_executor.layers.quantization.utils.marlin_utils_test import get_weight_perm, marlin_weights

    pairs = b_q_weight.T.contiguous().view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).long()
    return marlin_weights(codes.T, size_k, size_n, num_bits, get_weight_perm(num_bits))


def tensors_on(device, stack):
    return [tensor.to(device) for tensor in (stack.codes, stack.block_scales, stack.global_scale)]


def prepared_by_vllm(gate_up, down, device="cpu", dtype=torch.bfloat16):
    """Returns words, scales and global scales for each stack. On a GPU, vLLM's own operator repacks the codes."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4 as vllm

    count, hidden, intermediate = down.shape
    layer = SimpleNamespace(
        num_experts=count, hidden_size=hidden, intermediate_size_per_partition=intermediate, params_dtype=dtype
    )
    stored = tensors_on(device, gate_up) + tensors_on(device, down)
    with patch.object(
        vllm.ops, "gptq_marlin_repack", reference_repack if device == "cpu" else vllm.ops.gptq_marlin_repack
    ):
        tensors = vllm.prepare_nvfp4_moe_layer_for_marlin(layer, *stored, is_act_and_mul=True)
    return tensors[:3], tensors[3:]


def originals(stack, parts):
    """Takes a stack apart into the checkpoint's matrices."""
    return [
        [Packed(*pair, scale) for pair in zip(codes.chunk(parts), block_scales.chunk(parts), strict=True)]
        for codes, block_scales, scale in zip(stack.codes, stack.block_scales, stack.global_scale, strict=True)
    ]


def both_layouts(stacks, device="cpu", prepare_on="cpu"):
    """Yields gate and up, then down: as `Packed` and as `MarlinPacked`, on `device`."""
    for stack, tensors, parts in zip(stacks, prepared_by_vllm(*stacks, prepare_on), (2, 1), strict=True):
        weight = MarlinPacked.from_vllm(*(tensor.to(device) for tensor in tensors), originals(stack, parts))
        yield Packed(*tensors_on(device, stack)), weight


def check_triton_decoder(packed, weight, dtype):
    from postrain.nvfp4 import gpu

    out = torch.full(weight.shape, torch.nan, dtype=dtype, device=weight.words.device)
    for experts in (slice(1, 3), slice(0, 1)):
        gpu.decode_experts(weight, experts, out[experts])
    assert torch.equal(out.cpu().float() * weight.multipliers().cpu()[:, None, None], decoded(packed))


def check_marlin_products(packed, weight, dtype, exactly):
    """Compares the product and the input's gradient with those from the checkpoint's layout."""
    _, height, width = packed.shape
    x = torch.randn(sum(COUNTS), width).to(weight.words.device, dtype).requires_grad_()
    grad = torch.randn(sum(COUNTS), height).to(x)
    outs = [grouped_linear(x, each, Groups(COUNTS)) for each in (weight, packed)]
    grads = [torch.autograd.grad(out, x, grad)[0] for out in outs]
    for got, want in (outs, grads):
        assert_near(got.detach(), want.detach().cpu().float(), dtype)
        assert not exactly or torch.equal(got.cpu(), want.cpu())
