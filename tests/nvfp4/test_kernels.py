"""The kernels against plain PyTorch. This file needs only torch, Triton and pytest on a GPU machine."""

import os
import subprocess
import sys

import pytest
import torch

from postrain.nvfp4.codec import Packed
from postrain.nvfp4.groups import Groups
from postrain.nvfp4.ops import dequantize, grouped_linear, grouped_lora

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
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
    x, grad = torch.randn(sum(COUNTS), width).to(dtype), torch.randn(sum(COUNTS), height).to(dtype)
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
    got = grouped_lora(ours[0].to(dtype), *ours[1:], Groups(COUNTS), 1.5)
    want.backward(grad)
    got.backward(grad.to(device, dtype))
    assert_near(got.detach(), want.detach(), dtype)
    for mine, theirs in zip(ours, (x, a, b), strict=True):
        assert_near(mine.grad, theirs.grad, dtype)
    assert not ours[2].grad[0].any()


@pytest.mark.parametrize("device", DEVICES)
def test_decoding_is_exact(device):
    weight = every_byte_with_every_scale(device)
    assert torch.equal(dequantize(weight, torch.float32).cpu(), decoded(weight))


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", DEVICES)
def test_forward_and_input_gradient(device, dtype, packed):
    check_products(device, dtype, packed)
    check_products(device, dtype, packed, height=296, width=400)


def check_odd_shapes():
    for dtype in (torch.float32, torch.bfloat16):
        for height, width in ((1, 16), (33, 48), (261, 272)):
            check_products("cpu", dtype, True, height, width)
            check_products("cpu", dtype, False, height, width)
        check_lora("cpu", dtype, shared=False)
    test_decoding_is_exact("cpu")


def in_a_process(function, **environment):
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r})[{function.__name__!r}]()"]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_odd_shapes_with_this_processors_vectors_and_with_avx2():
    check_odd_shapes()
    in_a_process(check_odd_shapes, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma")


def test_a_rows_result_does_not_depend_on_the_other_rows():
    weight, x = random_weight(1, 72, 400, "cpu"), torch.randn(30, 400)
    assert torch.equal(grouped_linear(x, weight, Groups([30]))[17:18], grouped_linear(x[17:18], weight, Groups([1])))


def test_nan_survives_rounding_to_bfloat16():
    x = torch.full((1, 16), -1, dtype=torch.int32).view(torch.float32)  # rounding its bits up would give zero
    assert grouped_linear(x, torch.ones(1, 2, 16), Groups([1]), torch.bfloat16).isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("fused_rows", [0, 1000])
def test_both_gpu_paths_match_and_never_wait_for_the_device(monkeypatch, fused_rows):
    monkeypatch.setattr("postrain.nvfp4.gpu.FUSED_MAX_ROWS", fused_rows)
    monkeypatch.setattr("postrain.nvfp4.gpu.GPU_BUFFER_VALUES", 4 * 2048 * 2048)
    check_products("cuda", torch.bfloat16, True, 2048, 2048)
    weight, x = random_weight(8, 2048, 2048, "cuda"), torch.randn(250, 2048, device="cuda").bfloat16().requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        grouped_linear(x, weight, Groups(COUNTS)).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("native", [True, False])
def test_a_weight_of_several_tiles_with_or_without_the_librarys_gemm(monkeypatch, native):
    monkeypatch.setattr("postrain.nvfp4.cpu.CPU_TILE_VALUES", 96 * 20)
    monkeypatch.setattr("postrain.nvfp4.cpu.USE_LIBRARY", native)
    check_products("cpu", torch.bfloat16, packed=True, height=70)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", DEVICES)
def test_lora_and_its_gradients(device, dtype, shared):
    check_lora(device, dtype, shared)


def test_nothing_decoded_is_kept_for_the_backward_pass():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        out = grouped_linear(torch.ones(250, 96, requires_grad=True), random_weight(8, 72, 96, "cpu"), Groups(COUNTS))
    assert out.requires_grad
    assert saved == []


def interpret():
    """The GPU backend on CPU tensors, fused and two experts at a time."""
    from postrain.nvfp4 import gpu, ops

    ops._backend = lambda device: gpu
    gpu.GPU_BUFFER_VALUES = 4 * 72 * 96
    weight = every_byte_with_every_scale("cpu")
    for dtype in (torch.float32, torch.bfloat16):
        out = torch.empty(weight.shape, dtype=dtype)
        gpu.decode(weight.codes, weight.block_scales, out)
        assert torch.equal(out.float(), decoded(weight))
        gpu.FUSED_MAX_ROWS = 0
        for flag in (True, False):
            check_products("cpu", dtype, packed=flag)
            check_lora("cpu", dtype, shared=flag)
    gpu.FUSED_MAX_ROWS = 1000
    check_products("cpu", torch.float32, packed=True)  # the interpreter cannot multiply in bfloat16


def test_the_gpu_backend_matches_in_tritons_interpreter():
    in_a_process(interpret, TRITON_INTERPRET="1")


@pytest.mark.parametrize(("capability", "kind", "rows"), [(90, "*bf16", 16), (100, "*bf16", 64), (90, "*fp32", 16)])
def test_the_triton_kernels_compile(capability, kind, rows, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from postrain.nvfp4.gpu import BLOCKS_PER_PROGRAM, FUSED_SIDE
    from postrain.nvfp4.triton_kernels import decode_kernel, fused_kernel

    def build(kernel, types, constants):
        source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants)
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        assert compiled.asm["cubin"]
        return compiled.asm["ptx"]

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    weight = {"codes": "*u8", "scales": "*u8"}
    build(decode_kernel, weight | {"out": kind, "num_blocks": "i32"}, {"BLOCKS": BLOCKS_PER_PROGRAM})
    types = {"x": kind, **weight, "global_scales": "*fp32", "tiles": "*i32", "out": kind}
    for forward in (True, False):
        sizes = {"HEIGHT": 4096, "WIDTH": 6144, "FORWARD": forward, "ROWS": rows, "SIDE": FUSED_SIDE}
        assert ("mma" in build(fused_kernel, types, sizes)) == (kind == "*bf16")
