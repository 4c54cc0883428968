"""Checks of the NVFP4 kernels against plain PyTorch, for any device."""

import torch

from postrain.nvfp4.adapted import adapted_linear
from postrain.nvfp4.codec import Fp8, Packed
from postrain.nvfp4.groups import Groups
from postrain.nvfp4.ops import dequantize, grouped_linear, head_logits, with_padded_rank

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
COUNTS = [0, 1, 7, 0, 200, 2, 40, 0]  # more rows than one task or tile takes, and empty experts at either end


def decoded(weight):
    codes = weight.codes.cpu().long()
    values = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2)]
    return (
        values
        * weight.block_scales.cpu().float().repeat_interleave(16, -1)
        * weight.global_scale.cpu()[..., None, None]
    )


def random_weight(experts, height, width, device):
    codes = torch.randint(256, (experts, height, width // 2), dtype=torch.uint8)
    scales = (torch.rand(experts, height, width // 16) * 8).to(torch.float8_e4m3fn)
    return Packed(codes.to(device), scales.to(device), (torch.rand(experts) / 100 + 0.001).to(device))


def every_byte_with_every_scale(device):
    scales = torch.tensor([bits for bits in range(256) if bits & 127 != 127], dtype=torch.uint8)  # all but NaN
    codes = torch.arange(256, dtype=torch.uint8).repeat(len(scales), 1)
    block_scales = scales[:, None].repeat(1, 32).view(torch.float8_e4m3fn)
    return Packed(codes.to(device), block_scales.to(device), torch.ones((), device=device))


def by_expert(x, matrices):
    return torch.cat([rows @ matrix.T for rows, matrix in zip(x.split(COUNTS), matrices, strict=True)])


def assert_near(got, want, dtype):
    assert (got.cpu().float() - want).norm() < (1e-5 if dtype == torch.float32 else 1e-2) * want.norm()


def check_products(device, dtype, packed, height=72, width=96):
    torch.manual_seed(0)
    weight = random_weight(len(COUNTS), height, width, device)
    matrices = decoded(weight) if packed else decoded(weight).to(dtype).float()
    x = torch.randn(sum(COUNTS), width).to(dtype)
    grad = torch.randn(sum(COUNTS), height).to(dtype)
    ours = x.to(device, copy=True).requires_grad_()
    out = grouped_linear(ours, weight if packed else matrices.to(device, dtype), Groups(COUNTS))
    out.backward(grad.to(device))
    assert out.dtype == ours.grad.dtype == dtype
    assert_near(out.detach(), by_expert(x.float(), matrices), dtype)
    assert_near(ours.grad, by_expert(grad.float(), matrices.mT), dtype)


def check_lora(device, dtype, shared):
    torch.manual_seed(0)
    tensors = torch.randn(sum(COUNTS), 96), torch.randn(1 if shared else 8, 5, 96), torch.randn(8, 72, 5)
    (x, a, b), ours = ([t.to(place, copy=True).requires_grad_() for t in tensors] for place in ("cpu", device))
    grad = torch.randn(sum(COUNTS), 72)
    want = 1.5 * by_expert(x, b @ a)
    padded_a, padded_b = with_padded_rank(*ours[1:])
    got = grouped_linear(1.5 * grouped_linear(ours[0].to(dtype), padded_a, Groups(COUNTS)), padded_b, Groups(COUNTS))
    want.backward(grad)
    got.backward(grad.to(device, dtype))
    assert_near(got.detach(), want.detach(), dtype)
    for mine, theirs in zip(ours, (x, a, b), strict=True):
        assert_near(mine.grad, theirs.grad, dtype)
    assert not ours[2].grad[0].any()


# For each sibling, its height and how many experts its A and its B have, unless it has no adapter.
SIBLINGS = {
    "one": [(72, 8, 1)],
    "shared_a": [(40, 1, 8), (32, 1, 8)],
    "partly_adapted": [(24, 8, 8), (32, None, None), (16, 8, 8)],
}


def check_adapted_products(device, dtype, packed, siblings, experts=8, width=96, rank=5):
    """Compares outputs and gradients with autograd's, on merged weights. With one expert, it is a dense layer."""
    torch.manual_seed(0)
    heights = [height for height, _, _ in siblings]
    weight = random_weight(experts, sum(heights), width, device)
    matrices = decoded(weight) if packed else decoded(weight).to(dtype).float()
    shapes = [(sum(COUNTS), width)]
    for height, a, b in siblings:
        shapes += [(min(a, experts), rank, width), (min(b, experts), height, rank)] if a else []
    values = [0.1 * torch.randn(shape) for shape in shapes]
    theirs, ours = ([t.to(place, copy=True).requires_grad_() for t in values] for place in ("cpu", device))

    def adapters(leaves):
        factors = iter(leaves[1:])
        return [(next(factors), next(factors)) if a else None for _, a, _ in siblings]

    parts = zip(matrices.split(heights, 1), adapters(theirs), strict=True)
    merged = torch.cat([part + 1.5 * pair[1] @ pair[0] if pair else part for part, pair in parts], 1)
    want = by_expert(theirs[0], merged.expand(len(COUNTS), -1, -1))
    weight = weight if packed else matrices.to(device, dtype)
    got = torch.cat(adapted_linear(ours[0].to(dtype), weight, heights, adapters(ours), Groups(COUNTS), 1.5), 1)
    grad = torch.randn(want.shape)
    want.backward(grad)
    got.backward(grad.to(device, dtype))
    assert_near(got.detach(), want.detach(), dtype)
    for mine, leaf in zip(ours, theirs, strict=True):
        assert_near(mine.grad, leaf.grad, dtype)


def check_all_adapted_products(device, dtype, packed):
    for siblings in SIBLINGS.values():
        for experts in (1, len(COUNTS)):
            check_adapted_products(device, dtype, packed, siblings, experts)


def check_fp8_products(device, dtype):
    """Compares a head's logits, and a dense layer with an adapter and its gradients. Each row has another scale."""
    torch.manual_seed(0)
    values = (100 * torch.randn(1, 72, 96)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.rand(1, 72) / 100
    matrix = values[0].float() * scales.T
    weight = Fp8(values.to(device), scales.to(device))
    inputs = [torch.randn(shape) / 4 for shape in ((50, 96), (1, 5, 96), (1, 72, 5))]
    (x, a, b), ours = ([t.to(place, copy=True).requires_grad_() for t in inputs] for place in ("cpu", device))
    logits = head_logits(ours[0].to(dtype), Fp8(weight.values[0], weight.row_scales[0]))
    (out,) = adapted_linear(ours[0].to(dtype), weight, [72], [tuple(ours[1:])], Groups([50]), 1.5)
    assert (logits.dtype, out.dtype) == (torch.float32, dtype)
    got = torch.cat([logits, out])
    want = torch.cat([x @ matrix.T, x @ (matrix + 1.5 * b[0] @ a[0]).T])
    grad = torch.randn(want.shape)
    want.backward(grad)
    got.backward(grad.to(device))
    assert_near(got.detach(), want.detach(), dtype)
    for mine, theirs in zip(ours, (x, a, b), strict=True):
        assert_near(mine.grad, theirs.grad, dtype)


def check_decoding(device):
    weight = every_byte_with_every_scale(device)
    assert torch.equal(dequantize(weight, torch.float32).cpu(), decoded(weight))
