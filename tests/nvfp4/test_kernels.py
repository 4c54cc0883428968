"""The kernels against plain PyTorch, as far as that needs no GPU."""

import gc
import os
import subprocess
import sys
from pathlib import Path
from types import FunctionType, ModuleType

import numpy as np
import pytest
import torch

from postrain.nvfp4.adapted import adapted_linear
from postrain.nvfp4.cpu import AdaptedProduct
from postrain.nvfp4.groups import Groups
from postrain.nvfp4.ops import grouped_linear
from tests.support.cpu_kernels import check_all_row_kernels
from tests.support.kernels import (
    COUNTS,
    assert_near,
    check_adapted_products,
    check_all_adapted_products,
    check_decoding,
    check_fp8_products,
    check_lora,
    check_products,
    decoded,
    every_byte_with_every_scale,
    random_weight,
)


def test_decoding_is_exact():
    check_decoding("cpu")


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_forward_and_input_gradient(dtype, packed):
    check_products("cpu", dtype, packed)
    check_products("cpu", dtype, packed, height=296, width=400)


def check_odd_shapes():
    for dtype in (torch.float32, torch.bfloat16):
        for height, width in ((1, 16), (33, 48), (261, 272), (7, 1056), (530, 1072)):
            check_products("cpu", dtype, True, height, width)
            check_products("cpu", dtype, False, height, width)
        check_lora("cpu", dtype, shared=False)
        for packed in (True, False):
            check_adapted_products("cpu", dtype, packed, [(531, 8, 1), (17, None, None), (9, 8, 8)], 8, 1072, rank=40)
    check_decoding("cpu")
    check_all_row_kernels()


def in_a_process(function, **environment):
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r})[{function.__name__!r}]()"]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_odd_shapes_with_this_processors_vectors_and_with_avx2():
    check_odd_shapes()
    in_a_process(check_odd_shapes, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_that_is_described_once_follows_its_inputs_and_its_adapters_values(dtype):
    weight = random_weight(2, 104, 96, "cpu")
    adapters = [(torch.zeros(2, 8, 96, dtype=dtype), torch.zeros(2, height, 8, dtype=dtype)) for height in (40, 64)]
    product = AdaptedProduct(weight, adapters, Groups([0, 0]))
    for counts in ([3, 9], [5, 0]):
        changes = [b.normal_().float() @ a.normal_(std=0.1).float() for a, b in adapters]
        matrices = decoded(weight) + torch.cat(changes, 1)
        x = torch.randn(sum(counts), 96).to(dtype)
        want = torch.cat([rows.to(each.dtype) @ each.T for rows, each in zip(x.split(counts), matrices, strict=True)])
        assert_near(product(x, Groups(counts)), want, dtype)
    with pytest.raises(ValueError, match="Cannot multiply"):
        product(x, Groups([5, 1]))
    with pytest.raises(ValueError, match="do not fit"):
        AdaptedProduct(weight, adapters[:1], Groups([0, 0]))


@pytest.mark.parametrize("width", [48, 1120, 1200])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rows_result_does_not_depend_on_the_other_rows(monkeypatch, dtype, width):
    monkeypatch.setattr("postrain.nvfp4.cpu.USE_LIBRARY", False)
    weight = random_weight(1, 600, width, "cpu")
    adapters = [(torch.randn(1, 8, width), torch.randn(1, 600, 8))]
    x = torch.randn(200, width).to(dtype)
    (together,) = adapted_linear(x, weight, [600], adapters, Groups([200]))
    for rows in range(1, 15):  # of which a few are multiplied while the weight is decoded
        (few,) = adapted_linear(x[170 : 170 + rows], weight, [600], adapters, Groups([rows]))
        assert torch.equal(together[170 : 170 + rows], few)


def test_an_adapter_of_another_shape_is_refused_before_the_kernel_reads_it():
    adapters = [(torch.ones(2, 8, 96), torch.ones(2, 64, 8))]
    with pytest.raises(ValueError, match="does not fit"):
        adapted_linear(torch.ones(3, 96), random_weight(2, 72, 96, "cpu"), [72], adapters, Groups([1, 2]))


def test_nan_survives_rounding_to_bfloat16():
    x = torch.full((1, 16), -1, dtype=torch.int32).view(torch.float32)  # rounding its bits up would give zero
    assert grouped_linear(x, torch.ones(1, 2, 16), Groups([1]), torch.bfloat16).isnan().all()


@pytest.mark.parametrize("native", [True, False])
def test_a_weight_of_several_tiles_with_or_without_the_librarys_gemm(monkeypatch, native):
    monkeypatch.setattr("postrain.nvfp4.cpu.CPU_TILE_VALUES", 96 * 20)
    monkeypatch.setattr("postrain.nvfp4.cpu.USE_LIBRARY", native)
    check_products("cpu", torch.bfloat16, packed=True, height=70)
    check_all_adapted_products("cpu", torch.bfloat16, packed=True)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_and_its_gradients(dtype, shared):
    check_lora("cpu", dtype, shared)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_with_its_adapters_and_their_gradients(dtype, packed):
    check_all_adapted_products("cpu", dtype, packed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_fp8_weight_of_several_stretches(monkeypatch, dtype):
    monkeypatch.setattr("postrain.nvfp4.fp8.CPU_TILE_VALUES", 96 * 32)
    check_fp8_products("cpu", dtype)


def check_a_rank_without_tokens():
    x, a, b = (torch.ones(shape, requires_grad=True) for shape in ((0, 96), (2, 8, 96), (1, 72, 8)))
    (out,) = adapted_linear(x, random_weight(2, 72, 96, "cpu"), [72], [(a, b)], Groups([0, 0]))
    out.sum().backward()
    assert out.shape == (0, 72)
    assert not a.grad.any() and not b.grad.any()


def test_a_rank_without_tokens_has_zero_gradients():
    check_a_rank_without_tokens()


def memory_held_by(*roots):
    """The address of each tensor and array that these objects lead to, through attributes, containers and closures."""
    addresses = set()
    seen = set()
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, type | ModuleType):
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            addresses.add(value.untyped_storage().data_ptr())
        elif isinstance(value, np.ndarray):
            addresses.add(value.ctypes.data)
        waiting += (value.__closure__ or ()) if isinstance(value, FunctionType) else gc.get_referents(value)
    return addresses


@pytest.mark.parametrize("packed", [True, False])
def test_nothing_decoded_is_kept_for_the_backward_pass(packed):
    weight = random_weight(8, 72, 96, "cpu") if packed else torch.ones(8, 72, 96)  # a plain one is rounded for its use
    groups = Groups(COUNTS)
    before = memory_held_by(weight, groups.bounds_tensor)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        out = grouped_linear(torch.ones(250, 96, dtype=torch.bfloat16, requires_grad=True), weight, groups)
    assert saved == []
    assert memory_held_by(vars(out.grad_fn), groups) == before  # a function's `ctx` is its output's `grad_fn`


def test_an_adapted_layer_keeps_only_its_input_and_a_thin_product_for_the_backward_pass():
    x, a, b = (torch.ones(shape, requires_grad=True) for shape in ((250, 96), (8, 8, 96), (8, 36, 8)))
    weight = random_weight(8, 72, 96, "cpu")
    groups = Groups(COUNTS)
    before = memory_held_by(weight, groups.bounds_tensor, x, a, b)
    gate, _ = adapted_linear(x, weight, [36, 36], [(a, b), (a, b)], groups)
    assert [each.shape for each in gate.grad_fn.saved_tensors if each.data_ptr() not in before] == [(250, 16)]
    assert memory_held_by(vars(gate.grad_fn)) <= before


def interpret():
    """The GPU backend on CPU tensors, fused and two experts at a time."""
    from postrain.nvfp4 import adapted, gpu, ops

    ops.backend = adapted.backend = lambda device: gpu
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
            check_all_adapted_products("cpu", dtype, packed=flag)
    check_a_rank_without_tokens()
    gpu.FUSED_MAX_ROWS = 1000
    check_all_adapted_products("cpu", torch.float32, packed=True)
    check_products("cpu", torch.float32, packed=True)  # the interpreter cannot multiply in bfloat16


def test_the_gpu_backend_matches_in_tritons_interpreter():
    in_a_process(interpret, TRITON_INTERPRET="1")


@pytest.mark.parametrize(("capability", "kind", "rows"), [(90, "*bf16", 16), (100, "*bf16", 64), (90, "*fp32", 16)])
def test_the_triton_kernels_compile(capability, kind, rows, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from postrain.nvfp4.gpu import BLOCKS_PER_PROGRAM, FUSED_SIDE
    from postrain.nvfp4.marlin_kernels import marlin_decode_kernel, marlin_fused_kernel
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
    marlin = {"codes": "*i32", "scales": "*u8"}
    sizes = {"HEIGHT": 4096, "WIDTH": 6144, "PADDED_HEIGHT": 4096, "PADDED_WIDTH": 6144, "PARTS": 2}
    build(marlin_decode_kernel, marlin | {"out": kind}, sizes)
    for forward in (True, False):
        ptx = build(marlin_fused_kernel, types | marlin, sizes | {"FORWARD": forward, "ROWS": rows})
        assert ("mma" in ptx) == (kind == "*bf16")
