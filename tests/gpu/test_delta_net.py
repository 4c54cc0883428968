"""flash-linear-attention's kernels on a pack, against the CPU's recurrences, which other tests hold to transformers."""

from importlib.util import find_spec

import pytest
import torch

from tests.support.delta_net import output_and_gradients

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("fla"), reason="needs flash-linear-attention")]


def test_deltanets_kernels_are_close_to_the_cpus():
    from postrain.compat.delta_net import kernels_for

    got = output_and_gradients(kernels_for(cpu=False), "cuda", torch.bfloat16)
    want = output_and_gradients(kernels_for(cpu=True), "cpu", torch.float32)
    for ours, exact in zip(got, want, strict=True):
        assert (ours - exact).norm() < 0.03 * exact.norm(), "the values differ from the CPU's"
