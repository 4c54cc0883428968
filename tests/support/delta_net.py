"""Runs DeltaNet's kernels on a pack of three samples, forward and backward."""

import torch
import torch.nn.functional as F

BOUNDS = [0, 70, 72, 100]  # the first sample has two chunks, and the second is shorter than the convolution


def output_and_gradients(kernels, device, dtype, heads=2, width=32):
    """Calls the kernels as Megatron's layer does."""
    convolve, l2norm, delta_rule = kernels
    torch.manual_seed(0)
    shapes = (1, BOUNDS[-1], 3 * heads * width), (3 * heads * width, 4), (2, 1, BOUNDS[-1], heads)
    x, weight, gates = (torch.randn(shape).bfloat16().to(device, dtype).requires_grad_() for shape in shapes)
    pack = {"cu_seqlens": torch.tensor(BOUNDS).int().to(device), "initial_state": None, "output_final_state": False}
    mixed, _ = convolve(x=x, weight=weight.detach(), bias=None, activation="silu", **pack)
    q, k, v = (part.contiguous() for part in mixed.unflatten(-1, (-1, width)).chunk(3, 2))
    decay = -0.05 * F.softplus(gates[0].float())
    output, _ = delta_rule(q=l2norm(q), k=l2norm(k), v=v, g=decay, beta=gates[1].float().sigmoid(), **pack)
    output.backward(torch.randn(output.shape).to(device, dtype))
    return [each.detach().cpu().float() for each in (output, x.grad, gates.grad)]
