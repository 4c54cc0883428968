"""Experts in Marlin's layout, which vLLM's own code prepared, against the checkpoint's values."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from postrain.errors import PostrainError
from postrain.memory.audit import KEPT, audit
from postrain.nvfp4.formats import format_of
from postrain.nvfp4.groups import Groups
from postrain.nvfp4.marlin import MarlinPacked
from postrain.nvfp4.ops import grouped_linear
from tests.support.commands import command
from tests.support.kernels import decoded
from tests.support.marlin import (
    COUNTS,
    SIZES,
    both_layouts,
    check_marlin_products,
    check_triton_decoder,
    originals,
    prepared_by_vllm,
    random_layer,
)

ROOT = Path(__file__).parents[2]
# With a largest scale of 100, vLLM multiplies all by 4. That saves all subnormal ones but the smallest.
LAYERS = {name: {"hidden": hidden, "intermediate": intermediate} for name, (hidden, intermediate) in SIZES.items()}
LAYERS["rescaled"] = LAYERS["whole"] | {"largest": 3}
LAYERS["small_scales"] = LAYERS["padded"] | {"small_scales": True}
LAYERS["small_scales_rescaled"] = LAYERS["padded"] | {"small_scales": True, "largest": 100}


def values_of(weight):
    return format_of(weight).decode(weight, torch.float32)


@pytest.mark.parametrize("layer", LAYERS)
def test_pytorch_decodes_the_checkpoints_values(layer):
    for packed, weight in both_layouts(random_layer(**LAYERS[layer])):
        assert weight.shape == packed.shape
        assert torch.equal(values_of(weight), decoded(packed))


@pytest.mark.parametrize(("layer", "count"), [("small_scales", 8), ("small_scales_rescaled", 2)])
def test_just_the_blocks_that_vllm_zeroed_are_kept(layer, count):
    for packed, weight in both_layouts(random_layer(**LAYERS[layer])):
        lost = values_of(replace(weight, zeroed=None)) != decoded(packed)
        assert weight.zeroed.positions.tolist() == lost.view(-1, 16).any(1).nonzero().flatten().tolist()
        assert len(weight.zeroed.positions) == count


def test_the_audit_counts_the_kept_blocks_apart_from_the_base():
    (_, weight), _ = both_layouts(random_layer(**LAYERS["small_scales"]))
    found = audit({"gate_up": weight}, {})
    assert found.bytes[KEPT] == 8 * 40
    assert found.bytes["packed base"] == weight.words.nbytes + weight.scales.nbytes + weight.global_scale.nbytes


def test_vllms_tensors_are_not_copied():
    stacks = random_layer(**LAYERS["padded"])
    tensors, _ = prepared_by_vllm(*stacks)
    weight = MarlinPacked.from_vllm(*tensors, originals(stacks[0], 2))
    assert [each.data_ptr() for each in format_of(weight).tensors(weight)] == [each.data_ptr() for each in tensors]


def layer_with_an_empty_expert():
    """ModelOpt writes a global scale of zero and NaN block scales for a matrix of zeros."""
    stacks = random_layer(**LAYERS["rescaled"])
    for stack in stacks:
        stack.global_scale[0] = 0
        stack.block_scales.view(torch.uint8)[0] = 0x7F
    return stacks


def test_a_matrix_of_zeros_with_nan_scales_decodes_to_zeros():
    for packed, weight in both_layouts(layer_with_an_empty_expert()):
        assert torch.equal(values_of(weight), decoded(packed).nan_to_num())


def test_tensors_that_cannot_give_the_checkpoints_values_are_refused():
    gate_up, down = random_layer(**LAYERS["whole"])
    tensors, down_tensors = prepared_by_vllm(gate_up, down)
    matrices = originals(gate_up, 2)

    def refused(reason, tensors, matrices):
        with pytest.raises(PostrainError, match=reason):
            MarlinPacked.from_vllm(*tensors, matrices)

    refused("not Marlin's layout", down_tensors, originals(random_layer(128, 128)[1], 1))
    refused("not Marlin's layout", (gate_up.codes, gate_up.block_scales, gate_up.global_scale), matrices)
    refused("not Marlin's layout", tensors, matrices[:2])
    refused("holds another expert", tensors, [matrices[0], matrices[2], matrices[1]])
    refused("for bfloat16", prepared_by_vllm(gate_up, down, dtype=torch.float16)[0], matrices)
    gate, up = matrices[2]
    refused("different global scales", tensors, [*matrices[:2], [gate, replace(up, global_scale=2 * up.global_scale)]])
    gate_up.block_scales.view(torch.uint8)[1, 64:] = 7
    refused(r"zeroes 16\.7%", prepared_by_vllm(gate_up, down)[0], matrices)
    gate_up.global_scale[0] = 600  # overflows float32 in vLLM
    refused("no room for that scale", prepared_by_vllm(gate_up, down)[0], matrices)


def test_a_cpu_refuses_to_multiply():
    _, weight = next(both_layouts(random_layer(**LAYERS["whole"])))
    with pytest.raises(TypeError, match="Only a GPU"):
        grouped_linear(torch.ones(sum(COUNTS), 128), weight, Groups(COUNTS))


def check_that_a_trainer_finds_one_wrong_code(packed, weight):
    from postrain.trainer import expert_check

    expert_check.COMPARED_VALUES = 2 * weight.shape[1] * weight.shape[2]
    assert expert_check.first_wrong_expert(weight, originals(packed, weight.parts)) is None
    other = replace(packed, codes=packed.codes.clone())
    other.codes[2, -1, -1] ^= 1
    assert expert_check.first_wrong_expert(weight, originals(other, weight.parts)) == 2


def interpret(path):
    """Runs the GPU backend on CPU tensors: fused, and decoding one expert at a time."""
    from postrain.nvfp4 import adapted, gpu, ops

    ops.backend = adapted.backend = lambda device: gpu
    gpu.GPU_BUFFER_VALUES = 1
    for layer, packed, weight in torch.load(path, weights_only=False):
        gpu.FUSED_MAX_ROWS = 0
        for dtype in (torch.float32, torch.bfloat16):
            check_triton_decoder(packed, weight, dtype)
        if layer == "small_scales":
            check_that_a_trainer_finds_one_wrong_code(packed, weight)
        check_marlin_products(packed, weight, torch.bfloat16, exactly=True)
        gpu.FUSED_MAX_ROWS = 1000
        # Padding changes the order of the sums. The interpreter cannot multiply in bfloat16.
        check_marlin_products(packed, weight, torch.float32, exactly=layer in ("whole", "rescaled"))


def test_tritons_interpreter_decodes_exactly_and_multiplies_as_from_the_checkpoints_layout(tmp_path):
    weights = [(layer, *pair) for layer, options in LAYERS.items() for pair in both_layouts(random_layer(**options))]
    torch.save(weights, tmp_path / "weights.pt")
    command("tests.nvfp4.test_marlin", tmp_path / "weights.pt", cwd=ROOT, TRITON_INTERPRET="1")


if __name__ == "__main__":
    interpret(sys.argv[1])
