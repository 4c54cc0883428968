"""The trainer's kernels compile for an H100 and a B200 at the recipes' shapes: `make check-kernels`. It needs nvcc.

The functions that launch the kernels run on tensors without storage, so they choose the kernels' parameters as in a
run. Only the launch is left out.
"""

import json
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch

from postrain.hydra_config import load_config
from postrain.models.attention.sparse_latent import INDEXER_BLOCK_TOKENS
from postrain.models.weights import BaseWeights
from postrain.nvfp4.codec import BLOCK, Packed
from postrain.nvfp4.groups import Groups
from postrain.nvfp4.marlin import MarlinPacked
from tests.simulated_gpu.checkpoints import write_glm, write_qwen
from tests.support.delta_net import output_and_gradients

GLM_RECIPES = ["glm_nvfp4", "glm_nvfp4_h100"]  # the others have the trainer of glm_nvfp4
RECIPES = dict.fromkeys(GLM_RECIPES, write_glm) | {"qwen3_30b_nvfp4": write_qwen}
NVFP4_KERNELS = {"decode_kernel", "fused_kernel", "marlin_decode_kernel", "marlin_fused_kernel"}
SPARSE_KERNELS = {"tl_indexer_fwd_impl", "clean_logits_", "sparse_mla_fwd", "preprocess", "bwd", "postprocess"}
SHARED_MEMORY_BYTES = 227 * 1024  # the most that one block may have, on either card


@pytest.fixture(scope="module", params=[90, 100], ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    """Each recipe's config, and its model's headers."""
    bases = {write: BaseWeights(write(tmp_path_factory.mktemp("model"))) for write in set(RECIPES.values())}
    return {name: (load_config([f"+experiment={name}"]), bases[write]) for name, write in RECIPES.items()}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def packed_weights(config, base):
    """One of each shape that a trainer rank multiplies by. Experts come in Marlin's layout too."""
    shapes = set()
    for siblings in base.architecture.siblings():
        first = siblings[0]
        if base.is_packed(f"{first.module(0)}.weight"):
            assert first.experts or config.trainer.tp == 1, "This check does not split matrices among ranks."
            count = first.experts // config.trainer.ep or 1
            height = sum(projection.out_features for projection in siblings)
            shapes.add((count, height, first.in_features, len(siblings)))
    for count, height, width, parts in sorted(shapes):
        codes = empty(count, height, width // 2, dtype=torch.uint8)
        block_scales = empty(count, height, width // BLOCK, dtype=torch.float8_e4m3fn)
        global_scale = empty(count, dtype=torch.float32)
        yield Packed(codes, block_scales, global_scale)
        if count > 1:
            words = empty(count, width // BLOCK, 2 * height, dtype=torch.int32)
            yield MarlinPacked(words, block_scales.mT.contiguous(), global_scale, (count, height, width), parts)


@pytest.fixture
def triton_kernels(capability, monkeypatch, tmp_path_factory):
    """Collects the kernels that Triton would have launched."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps its compiled kernels by device
        get_current_stream=lambda device: None,
    )
    compiled = set()
    run = JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        compiled.add(run(kernel, *arguments, warmup=True, **options))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
    monkeypatch.setattr(driver, "_active", card)
    monkeypatch.setattr(JITFunction, "run", compile_only)
    return compiled


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_nvfp4_kernels_compile(recipe, recipes, capability, triton_kernels):
    from postrain.nvfp4 import gpu

    weights = list(packed_weights(*recipes[recipe]))
    for weight in weights:
        count, height, width = weight.shape
        gpu.decode_experts(weight, slice(0, count), empty(*weight.shape))
        for tile_rows in gpu.FUSED_TILE_ROWS:
            rows = tile_rows // 2
            gpu.matmul(empty(count * rows, width), weight, Groups([rows] * count), torch.bfloat16)
            gpu.input_grad(empty(count * rows, height), weight, Groups([rows] * count), torch.bfloat16)
    products = [kernel for kernel in triton_kernels if kernel.name.endswith("fused_kernel")]
    assert len(products) == 2 * len(gpu.FUSED_TILE_ROWS) * len({(type(each), each.shape[1:]) for each in weights}) > 0
    assert all("mma" in kernel.asm["ptx"] for kernel in products), "A product does not use the tensor cores."
    assert {kernel.name for kernel in triton_kernels} == NVFP4_KERNELS
    shared = max(kernel.metadata.shared for kernel in triton_kernels)
    print(f"{len(triton_kernels)} kernels, with at most {shared} bytes of shared memory")
    assert shared <= SHARED_MEMORY_BYTES
    for kernel in triton_kernels:
        assert f".target sm_{capability}a" in kernel.asm["ptx"]
        assert kernel.asm["cubin"]


def results_of(program, positions, inputs):
    """What a tilelang kernel returns: its parameters at `positions`, whose named sizes are those of `inputs`."""
    buffers = [program.buffer_map[parameter] for parameter in program.params]
    outputs = [position % len(buffers) for position in positions]
    given = [buffer for position, buffer in enumerate(buffers) if position not in outputs]
    sizes = {}
    for buffer, tensor in zip(given, inputs, strict=True):
        sizes |= zip(map(str, buffer.shape), tensor.shape, strict=True)
    results = []
    for buffer in (buffers[position] for position in outputs):
        shape = [sizes.get(str(size)) or int(size) for size in buffer.shape]
        results.append(empty(*shape, dtype=getattr(torch, buffer.dtype)))
    return results[0] if len(results) == 1 else results


@pytest.fixture(scope="module")
def tilelang_kernels(capability):
    """Holds the kernel that tilelang would have launched last under each name, compiled anew for `capability`."""
    from megatron.core.transformer.experimental_attention_variant.ops import (
        tilelang_indexer_fwd,
        tilelang_sparse_mla_bwd,
        tilelang_sparse_mla_fwd,
    )
    from tilelang.jit import JITImpl

    launched = {}

    def compile_only(function, *arguments, **options):
        kernel = function.compile(*arguments, **options)

        def launch(*inputs):
            launched[function.func.orig_func.__name__] = kernel
            return results_of(kernel.prim_func, function.out_idx, inputs) if function.out_idx else None

        return launch

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILELANG_DEFAULT_TARGET", json.dumps({"kind": "cuda", "arch": f"sm_{capability}a"}))
        patch.setenv("TILELANG_DISABLE_CACHE", "1")
        patch.setattr(JITImpl, "__call__", compile_only)
        for module in (tilelang_indexer_fwd, tilelang_sparse_mla_bwd, tilelang_sparse_mla_fwd):
            for name in vars(module):
                if name.endswith("_kernel_cache"):  # Megatron's, which would keep the other card's kernels
                    patch.setattr(module, name, OrderedDict())
        yield launched


@pytest.mark.parametrize("recipe", GLM_RECIPES)
def test_the_sparse_attention_kernels_compile(recipe, recipes, capability, tilelang_kernels):
    from megatron.core.transformer.experimental_attention_variant.ops import tilelang_dsa

    config, base = recipes[recipe]
    attention = base.architecture.attention
    tokens = config.trainer.micro_batch_tokens
    own_tokens = tokens // config.trainer.tp  # a rank has all heads of its own tokens, and all keys
    tilelang_kernels.clear()
    bounds = empty(own_tokens, dtype=torch.int32)
    chosen = tilelang_dsa.run_fused_qk_topk(
        empty(own_tokens, 1, attention.index_heads, attention.index_dim),
        empty(tokens, 1, attention.index_dim),
        empty(own_tokens, 1, attention.index_heads, dtype=torch.float32),
        attention.index_topk,
        starts=bounds,
        ends=bounds,
        block_size=INDEXER_BLOCK_TOKENS,
    )
    width = attention.kv_rank + attention.rope_dim
    scale = (attention.nope_dim + attention.rope_dim) ** -0.5
    query = empty(own_tokens, 1, attention.heads, width).requires_grad_()
    key = empty(tokens, 1, 1, width).requires_grad_()
    tilelang_dsa.run_fused_absorbed_sparse_attention(query, key, chosen, scale, attention.kv_rank).sum().backward()

    assert set(tilelang_kernels) == SPARSE_KERNELS
    for name, kernel in tilelang_kernels.items():
        (function,) = kernel.artifact.device_mod.functions.values()
        shared = int(function.attrs.get("dyn_shared_memory_buf") or 0)
        print(f"{name}: {shared} bytes of shared memory")
        assert shared <= SHARED_MEMORY_BYTES
        assert kernel.target.attrs["arch"] == f"sm_{capability}a"
        assert kernel.execution_backend_spec.enable_device_compile, "nvcc did not run."


@pytest.fixture(scope="module")
def delta_net_kernels():
    """Imported before Triton is told of a card, about which flash-linear-attention would then ask the driver."""
    from postrain.compat.delta_net import kernels_for

    return kernels_for(cpu=False)


def test_deltanets_kernels_compile(delta_net_kernels, triton_kernels, tilelang_kernels, monkeypatch):
    """At Qwen3.6's widths, each with the first of the settings among which Triton would choose by timing them."""
    from fla.utils import _device
    from triton.runtime.autotuner import Autotuner

    monkeypatch.setattr(_device, "get_all_max_shared_mem", lambda: [SHARED_MEMORY_BYTES])
    _device.check_shared_mem.cache_clear()
    monkeypatch.setattr(Autotuner, "prune_configs", lambda self, _: self.configs[:1])
    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0, 0, 0])
    tilelang_kernels.clear()
    output_and_gradients(delta_net_kernels, "cpu", torch.bfloat16, heads=32, width=128)
    print(sorted({kernel.name for kernel in triton_kernels}), list(tilelang_kernels))
    assert len({kernel.name for kernel in triton_kernels}) >= 10
    assert max(kernel.metadata.shared for kernel in triton_kernels) <= SHARED_MEMORY_BYTES
    (backward,) = tilelang_kernels.values()
    (function,) = backward.artifact.device_mod.functions.values()
    assert int(function.attrs["dyn_shared_memory_buf"]) <= SHARED_MEMORY_BYTES
