"""The format, against NVIDIA's and the vLLM project's own quantizers."""

import json

import pytest
import torch
from compressed_tensors.compressors import NVFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from hypothesis import given
from hypothesis import strategies as st
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import save_file

from postrain.errors import PostrainError
from postrain.nvfp4.checkpoint import Checkpoint
from postrain.nvfp4.codec import Packed, quantize
from postrain.nvfp4.ops import dequantize

SCHEME = preset_name_to_scheme("NVFP4A16", ["Linear"])


@pytest.fixture(scope="module")
def weight():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(96, 256, generator=generator) * torch.rand(96, 1, generator=generator) ** 4


def by_modelopt(weight):
    packed, block_scales, global_scale = NVFP4QTensor.quantize(weight.clone(), 16)
    values = packed.dequantize(torch.float32, scale=block_scales, double_scale=global_scale, block_sizes={-1: 16})
    return {"weight": packed._quantized_data, "weight_scale": block_scales, "weight_scale_2": global_scale}, values


def by_compressed_tensors(weight):
    blocks = weight.unflatten(1, (-1, 16))
    global_scale = generate_gparam(weight.min(), weight.max())
    scales, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), SCHEME.weights, global_scale)
    state = {"weight": weight, "weight_scale": scales, "weight_global_scale": global_scale}
    stored = NVFP4PackedCompressor.compress(state, SCHEME)
    return stored, NVFP4PackedCompressor.decompress(dict(stored), SCHEME)["weight"]


def as_checkpoint(folder, stored, config=None):
    save_file({f"m.{name}": value for name, value in stored.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config or {}))
    return Checkpoint(folder)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bytes_and_values_equal_modelopts(weight, dtype):
    ours = quantize(weight.to(dtype))
    stored, values = by_modelopt(weight.to(dtype))
    assert torch.equal(ours.codes, stored["weight"])
    assert torch.equal(ours.block_scales.view(torch.uint8), stored["weight_scale"].view(torch.uint8))
    assert ours.global_scale == stored["weight_scale_2"]
    torch.testing.assert_close(dequantize(ours, torch.float32), values, atol=0, rtol=1e-6)


def test_bytes_and_values_equal_compressed_tensors(weight):
    weight = weight[weight.abs().amax(1) > 1e-3]  # the two libraries disagree on blocks whose scale underflows
    ours = quantize(weight)
    stored, values = by_compressed_tensors(weight)
    assert torch.equal(ours.codes, stored["weight_packed"])
    assert torch.equal(ours.block_scales.view(torch.uint8), stored["weight_scale"].view(torch.uint8))
    torch.testing.assert_close(dequantize(ours, torch.float32), values.float(), atol=0, rtol=2**-7)  # it gives bfloat16


@pytest.mark.parametrize("library", [by_modelopt, by_compressed_tensors])
def test_either_librarys_file_reads_as_the_same_values(weight, tmp_path, library):
    weight = weight[weight.abs().amax(1) > 1e-3]
    checkpoint = as_checkpoint(tmp_path, library(weight)[0])
    want = by_modelopt(weight)[1]
    torch.testing.assert_close(dequantize(checkpoint.read("m.weight"), torch.float32), want, atol=0, rtol=1e-6)
    part = checkpoint.read("m.weight", slice(8, 24), slice(32, 96))
    assert torch.equal(part.codes, checkpoint.read("m.weight").codes[8:24, 16:48])
    assert part.block_scales.shape == (16, 4)


def test_ties_round_to_the_even_code():
    row = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6] * 2]) * torch.tensor([1] * 8 + [-1] * 8)
    values = dequantize(quantize(row, torch.tensor(1.0)), torch.float32)[0].tolist()
    assert values == [0, 1, 1, 2, 2, 4, 4, 6, 0, -1, -1, -2, -2, -4, -4, -6]


def test_an_all_zero_matrix_stays_zero(tmp_path):
    zeros = torch.zeros(4, 32)
    assert torch.equal(dequantize(quantize(zeros), torch.float32), zeros)
    theirs = as_checkpoint(tmp_path, by_modelopt(zeros)[0]).read("m.weight")
    assert torch.equal(dequantize(theirs, torch.float32), zeros)


@given(st.integers(0, 2**32), st.floats(-20, 20), st.integers(1, 4))
def test_every_value_gets_the_nearest_code(seed, exponent, blocks):
    weight = torch.randn(3, 16 * blocks, generator=torch.Generator().manual_seed(seed)) * 2**exponent
    packed = quantize(weight)
    steps = (packed.block_scales.float() * packed.global_scale).repeat_interleave(16, 1)
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]) * steps[..., None]
    best = (weight.abs()[..., None] - grid).abs().amin(-1)
    assert ((dequantize(packed, torch.float32) - weight).abs() <= best + 1e-5 * steps).all()


@given(
    st.binary(min_size=32, max_size=32), st.lists(st.integers(0, 0x7E), min_size=4, max_size=4), st.integers(-20, 20)
)
def test_any_bytes_decode_as_modelopt_decodes_them(codes, scales, exponent):
    codes = torch.tensor(list(codes), dtype=torch.uint8).view(2, 16)
    scale = torch.tensor(1.3 * 2.0**exponent)
    scales = torch.tensor(scales, dtype=torch.uint8).view(torch.float8_e4m3fn).view(2, 2)
    theirs = NVFP4QTensor(torch.Size([2, 32]), torch.float32, codes.clone())
    want = theirs.dequantize(torch.float32, scale=scales, double_scale=scale, block_sizes={-1: 16})
    torch.testing.assert_close(dequantize(Packed(codes, scales, scale), torch.float32), want, atol=0, rtol=1e-6)


@pytest.mark.parametrize("scheme", ["NVFP4_AWQ", "NVFP4_SVD", "MIXED_PRECISION", "FP8"])
def test_other_schemes_are_refused_by_name(weight, tmp_path, scheme):
    with pytest.raises(PostrainError, match=scheme):
        as_checkpoint(tmp_path, by_modelopt(weight)[0], {"quantization_config": {"quant_algo": scheme}})
