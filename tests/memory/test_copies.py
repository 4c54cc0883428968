"""The audit tells copies by their values, for weights in a checkpoint's layout, in Marlin's and unquantized."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from postrain.memory.audit import audit
from postrain.memory.copies import CopyFinder
from postrain.nvfp4.codec import Fp8, quantize
from postrain.sampler.weights import base_weights
from tests.support.reference import decode

EXPERTS = 3
HIDDEN = 256
WIDTH = 192


def quantized(*shape, seed):
    packed = quantize(torch.randn(shape, generator=torch.Generator().manual_seed(seed)))
    return packed.codes, packed.block_scales, packed.global_scale.expand(shape[:-2]).clone()


def repack(b_q_weight, size_k, size_n, num_bits):
    """Stands in for vLLM's CUDA operation, with the reference that vLLM tests that operation against."""
    from vllm.model_executor.layers.quantization.utils.marlin_utils_test import get_weight_perm, marlin_weights

    codes = torch.stack([b_q_weight >> shift & 15 for shift in range(0, 32, 4)], 1).flatten(0, 1)
    return marlin_weights(codes, size_k, size_n, num_bits, get_weight_perm(num_bits))


def module_of(**tensors):
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        module.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    return module


def experts_module(*tensors):
    names = [f"{weight}_weight{part}" for weight in ("w13", "w2") for part in ("", "_scale", "_scale_2")]
    return module_of(**dict(zip(names, tensors, strict=True)))


def prepared_for_marlin(stored, dense):
    """A layer of experts and a dense one, after vLLM's own preparation."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4 as marlin

    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "intermediate_size_per_partition": WIDTH}
    vars(dense).update(output_size_per_partition=128, input_size_per_partition=HIDDEN, params_dtype=torch.bfloat16)
    with patch.object(marlin.ops, "gptq_marlin_repack", repack):
        layer = SimpleNamespace(**sizes, params_dtype=torch.bfloat16)
        marlin.prepare_fp4_layer_for_marlin(dense)
        return experts_module(*marlin.prepare_nvfp4_moe_layer_for_marlin(layer, *stored, True)), dense


def make_model(layout):
    """The weights as the audit gets them, and each one's codes, block scales and global scale in the checkpoint."""
    stored = {
        "experts.w13_weight": quantized(EXPERTS, 2 * WIDTH, HIDDEN, seed=0),
        "experts.w2_weight": quantized(EXPERTS, HIDDEN, WIDTH, seed=1),
        "dense.weight": quantized(128, HIDDEN, seed=2),
    }
    if layout == "plain":
        return {name: decode(*parts).bfloat16() for name, parts in stored.items()}, stored
    *experts, codes, scales, global_scale = (part.clone() for parts in stored.values() for part in parts)
    dense = module_of(weight=codes, weight_scale=scales, weight_global_scale=global_scale)
    modules = prepared_for_marlin(experts, dense) if layout == "marlin" else (experts_module(*experts), dense)
    return base_weights(torch.nn.ModuleDict(zip(("experts", "dense"), modules, strict=True))), stored


@pytest.fixture(scope="module", params=["marlin", "checkpoint", "plain"])
def model(request):
    return make_model(request.param)


def shuffled(tensor):
    return tensor.flatten()[torch.randperm(tensor.numel())]


def half_filled(values):
    buffer = torch.zeros(values.numel())
    buffer[: len(buffer) // 2].normal_()
    return buffer


COPIES = {
    "decoded": lambda values: values.bfloat16(),
    "scaled": lambda values: 7 * values,
    "transposed": lambda values: values.mT.contiguous(),
    "the last matrix": lambda values: values.view(-1, *values.shape[-2:])[-1].clone(),
    "the last matrix, shuffled": lambda values: shuffled(values.view(-1, *values.shape[-2:])[-1]),
    "shuffled": lambda values: shuffled(values.bfloat16()),
    "columnwise": lambda values: quantize(values.mT.contiguous()).codes,
    "fp8": lambda values: values.to(torch.float8_e4m3fn),
    "columnwise fp8 as bytes": lambda values: values.mT.contiguous().to(torch.float8_e5m2).view(torch.uint8),
    "int8": lambda values: (20 * values).round().to(torch.int8),
}
INNOCENT = {
    "activations": lambda values: torch.randn_like(values).bfloat16(),
    "activations of one matrix's size": lambda values: torch.randn(values.shape[-2:]),
    "activations of the scales' size": lambda values: torch.randn(values.numel() // 16).bfloat16(),
    "activations of twice the scales' size": lambda values: torch.randn(values.numel() // 8).bfloat16(),
    "a buffer in use": half_filled,
    "zeros": torch.zeros_like,
    "a constant": lambda values: torch.full_like(values, 3.0),
    "not numbers": lambda values: torch.full_like(values, torch.nan),
    "magnitudes": lambda values: values.abs(),
    "another weight, decoded": lambda values: decode(*quantized(*values.shape, seed=9)),
    "another weight's codes": lambda values: quantized(*values.shape, seed=9)[0],
    "another weight's scales": lambda values: quantized(*values.shape, seed=9)[1],
    "an fp8 cache": lambda values: torch.randn_like(values).to(torch.float8_e4m3fn),
    "a block table": lambda values: torch.arange(values.numel() // 8, dtype=torch.int32),
    "a mask": lambda values: values > 0,
}


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_is_traced_to_its_weight(model, kind):
    weights, stored = model
    torch.manual_seed(100)  # no weight has this seed
    for name, parts in stored.items():
        assert CopyFinder(weights).original_of(COPIES[kind](decode(*parts))) == name


def test_codes_in_the_checkpoints_layout_and_in_marlins_are_copies(model):
    weights, stored = model
    marlin, _ = make_model("marlin")
    for name, (codes, _, _) in stored.items():
        assert marlin[name].dtype == torch.int32
        assert CopyFinder(weights).original_of(codes.clone()) == name
        assert CopyFinder(weights).original_of(marlin[name].clone()) == name


@pytest.mark.parametrize("kind", INNOCENT)
def test_a_tensor_that_only_has_a_weights_size_is_no_copy(model, kind):
    weights, stored = model
    torch.manual_seed(100)  # no weight has this seed
    for parts in stored.values():
        assert CopyFinder(weights).original_of(INNOCENT[kind](decode(*parts))) is None


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.float8_e4m3fn, torch.bfloat16])
def test_among_weights_of_zeros_only_the_shape_of_experts_makes_a_copy(dtype):
    experts = torch.zeros(2, 64, 512, dtype=torch.uint8).view(dtype)
    finder = CopyFinder({"experts": experts, "dense": experts[0].clone()})
    assert finder.original_of(experts.clone()) == (None if dtype == torch.float8_e4m3fn else "experts")
    assert finder.original_of(experts.flatten(0, 1).clone()) is None
    assert finder.original_of(experts[0].clone()) is None
    assert finder.original_of(torch.ones_like(experts)) is None


def test_a_widened_fp8_weight_is_a_copy_and_other_values_of_its_shape_are_not():
    torch.manual_seed(100)
    values, others = (50 * torch.randn(2, 128, HIDDEN)).to(torch.float8_e4m3fn)
    finder = CopyFinder({"dense": Fp8(values, torch.ones(128))})
    assert finder.original_of((values.float() * torch.rand(128, 1)).bfloat16()) == "dense"
    assert finder.original_of(values.T.contiguous()) == "dense"
    assert finder.original_of(others.bfloat16()) is None


def test_the_audit_counts_a_cloned_marlin_layer_and_no_graph_buffer():
    weights, stored = make_model("marlin")
    stored.clear()
    buffers = [torch.randn(weights[name].numel()).bfloat16() for name in weights if name.endswith("weight_scale")]
    known = audit(weights, {})  # other tests may have left copies of these same weights
    assert len(buffers) == 3
    assert not any("_scale, as torch.bfloat16" in copy for copy in known.copies)
    clones = [weight.clone() for weight in weights.values() if weight.ndim > 1]
    found = audit(weights, {})
    assert len(found.copies) - len(known.copies) == 6
    assert found.base_bytes - known.base_bytes == sum(clone.nbytes for clone in clones)


class Reads(TorchDispatchMode):
    """Lists the size of the largest tensor in each operation that is not a view."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.sizes.append(max(leaf.numel() for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)))
        return result


def test_large_tensors_are_read_in_pieces_and_only_if_sizes_agree():
    codes = torch.randint(256, (2, 2048 + 64, 2048), dtype=torch.uint8)
    scales = codes.roll(1).view(torch.float8_e4m3fn)
    plain = torch.randn(2048 + 64, 2048).bfloat16()
    suspects = {"codes": codes.flip(1), "scales": scales.clone(), "plain": plain.flip(0)}
    other = torch.randn(5000, 1000)
    with Reads() as reads:
        finder = CopyFinder({"codes": codes, "scales": scales, "plain": plain})
        assert finder.original_of(other) is None
        assert reads.sizes == []
        assert list(map(finder.original_of, suspects.values())) == list(suspects)
    assert max(reads.sizes) == 1 << 22
