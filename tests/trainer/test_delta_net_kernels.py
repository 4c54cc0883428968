"""flash-linear-attention's own kernels, in Triton's interpreter, compute what the CPU's recurrences do."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.support.delta_net import output_and_gradients


class _Counter(int):
    """A loop's counter, which a compiled kernel can convert to another type."""

    def to(self, _dtype):
        return int(self)


def compare():
    from fla.ops.common import chunk_delta_h
    from triton.runtime.autotuner import Autotuner

    from postrain.compat.delta_net import kernels_for

    chunk_delta_h.range = lambda *bounds: map(_Counter, range(*bounds))
    Autotuner.prune_configs = lambda self, _: self.configs[:1]
    Autotuner._bench = lambda *_, **__: [0, 0, 0]
    got, want = (output_and_gradients(kernels_for(cpu), "cpu", torch.float32) for cpu in (False, True))
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4)


def test_outputs_and_gradients_are_equal_on_a_pack():
    environment = os.environ | {"TRITON_INTERPRET": "1", "FLA_TILELANG": "0", "FLA_CACHE_RESULTS": "0"}
    command = [sys.executable, "-c", f"from {__name__} import compare; compare()"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
