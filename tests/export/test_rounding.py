"""The merge's kernels, against the same operations in PyTorch."""

import pytest
import torch

from postrain.errors import PostrainError
from postrain.export.rounding import Changed, Rounding
from postrain.nvfp4.codec import global_scale_for, quantize
from tests.support.reference import decode


def pair(seed):
    """Has rows of all sizes, zeros of both signs, and values that lie halfway between two of either format."""
    generator = torch.Generator().manual_seed(seed)
    before = torch.randn(64, 176, generator=generator) * torch.rand(64, 1, generator=generator) ** 8
    change = 0.05 * before * torch.randn(before.shape, generator=generator)
    before[:4] = change[:4] = 0
    before[1] = -0.0
    before[2] = 1 + torch.arange(176) / 256
    before[3] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -0.75, -1.25, -2.5, -5, 0, 0, 0] * 11)
    before[4, 0] = 6 * 448 / 2**seed  # which makes the global scale a power of two
    change[4, 0] = 0
    return before, change


def changed(before, change):
    return Changed(before, change, torch.eye(len(change)))


def require_sums(rounding, pairs, written):
    change = torch.cat([change for _, change in pairs]).double()
    made = torch.cat([after - before for (before, _), after in zip(pairs, written, strict=True)]).double()
    sums = change.square().sum(), (made * change).sum(), (made - change).square().sum()
    assert (rounding.wanted, rounding.kept, rounding.error) == pytest.approx(tuple(map(float, sums)), rel=1e-5)


def test_bfloat16_has_pytorchs_bits():
    rounding = Rounding()
    pairs = [pair(0), pair(1)]
    written = [rounding.to_bfloat16(changed(*each)) for each in pairs]
    for (before, change), after in zip(pairs, written, strict=True):
        assert after.view(torch.int16).equal((before + change).bfloat16().view(torch.int16))
    require_sums(rounding, pairs, written)
    extreme = torch.tensor([[torch.nan, torch.inf, -torch.inf, 3.4e38, 1e-40]])
    written = rounding.to_bfloat16(changed(extreme, torch.zeros(1, 5)))
    torch.testing.assert_close(written, extreme.bfloat16(), equal_nan=True)


@pytest.mark.parametrize("factor", [1.0, 0.37, 0.0])
def test_nvfp4_has_the_quantizers_bits_under_one_global_scale(factor):
    rounding = Rounding()
    pairs = [tuple(factor * each for each in pair(seed)) for seed in (0, 1)]
    scale = global_scale_for(*(before + change for before, change in pairs))
    written = rounding.to_nvfp4([changed(*each) for each in pairs])
    for (before, change), packed in zip(pairs, written, strict=True):
        wanted = quantize(before + change, scale)
        assert packed.codes.equal(wanted.codes)
        assert packed.block_scales.view(torch.uint8).equal(wanted.block_scales.view(torch.uint8))
        assert packed.global_scale.equal(scale)
    require_sums(rounding, pairs, [decode(each.codes, each.block_scales, each.global_scale) for each in written])


def test_block_scales_round_as_pytorchs_on_and_between_all_values_of_their_format():
    scales = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    halfway = (scales[1:] + scales[:-1]) / 2
    wanted = torch.cat([scales, halfway, halfway * 1.001, halfway * 0.999])
    weight = torch.zeros(len(wanted), 16)
    weight[:, 3] = -6 * wanted  # the largest makes the global scale 1
    (packed,) = Rounding().to_nvfp4([changed(weight, torch.zeros_like(weight))])
    assert packed.block_scales.view(torch.uint8).equal(quantize(weight).block_scales.view(torch.uint8))
    assert packed.codes.equal(quantize(weight).codes)


def test_a_packed_weight_with_a_low_rank_change_has_pytorchs_bits():
    torch.manual_seed(0)
    weight = quantize(torch.randn(70, 176))
    a, b = (torch.randint(-16, 16, shape) / 128 for shape in ((5, 176), (70, 5)))  # whose sums are exact in any order
    wanted = decode(weight.codes, weight.block_scales, weight.global_scale) + b @ a
    assert Rounding().to_bfloat16(Changed(weight, a, b)).equal(wanted.bfloat16())
    assert Rounding().to_nvfp4([Changed(weight, a, b)])[0].codes.equal(quantize(wanted).codes)


def test_a_width_that_has_no_whole_blocks_is_refused():
    with pytest.raises(PostrainError, match="24 inputs"):
        Rounding().to_nvfp4([changed(torch.ones(2, 24), torch.ones(2, 24))])
