"""flash-linear-attention's kernels on a pack, against the CPU's recurrences, which other tests hold to transformers."""

from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("fla"), reason="needs flash-linear-attention")]
BOUNDS = [0, 70, 72, 100]  # the first sample has two chunks, and the second is shorter than the convolution
HEADS = 2
WIDTH = 32


def output_and_gradients(kernels, device, dtype):
    """Calls the kernels as Megatron's layer does."""
    convolve, l2norm, delta_rule = kernels
    torch.manual_seed(0)
    shapes = (1, BOUNDS[-1], 3 * HEADS * WIDTH), (3 * HEADS * WIDTH, 4), (2, 1, BOUNDS[-1], HEADS)
    x, weight, gates = (torch.randn(shape).bfloat16().to(device, dtype).requires_grad_() for shape in shapes)
    pack = {"cu_seqlens": torch.tensor(BOUNDS).int().to(device), "initial_state": None, "output_final_state": False}
    mixed, _ = convolve(x=x, weight=weight.detach(), bias=None, activation="silu", **pack)
    q, k, v = (part.contiguous() for part in mixed.unflatten(-1, (-1, WIDTH)).chunk(3, 2))
    decay = -0.05 * F.softplus(gates[0].float())
    output, _ = delta_rule(q=l2norm(q), k=l2norm(k), v=v, g=decay, beta=gates[1].float().sigmoid(), **pack)
    output.backward(torch.randn(output.shape).to(device, dtype))
    return [each.detach().cpu().float() for each in (output, x.grad, gates.grad)]


def test_deltanets_kernels_are_close_to_the_cpus():
    from postrain.compat.delta_net import kernels_for

    got = output_and_gradients(kernels_for(cpu=False), "cuda", torch.bfloat16)
    want = output_and_gradients(kernels_for(cpu=True), "cpu", torch.float32)
    for ours, exact in zip(got, want, strict=True):
        assert (ours - exact).norm() < 0.03 * exact.norm(), "the values differ from transformers'"
