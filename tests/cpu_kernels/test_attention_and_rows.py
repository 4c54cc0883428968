"""The CPU's kernels besides the products, which tests/nvfp4 has. That also runs these checks with AVX2."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from postrain import cpu_kernels
from postrain.cpu_kernels import rowwise
from tests.support import cpu_kernels as checks

for_both_types = pytest.mark.parametrize("dtype", checks.DTYPES)


@for_both_types
@pytest.mark.parametrize("heads", checks.HEADS)
def test_attention_in_a_pack_and_its_gradients_equal_a_masked_softmaxs(dtype, heads):
    checks.check_attention(dtype, *heads)


@for_both_types
@pytest.mark.parametrize("heads", [*checks.HEADS, (14, 7, 32, 32)])
def test_a_token_attends_alike_in_a_prefill_and_when_it_is_decoded_from_scattered_keys(dtype, heads):
    checks.check_decoding(dtype, *heads)


@for_both_types
def test_keys_and_values_go_to_their_slots_and_padding_goes_nowhere(dtype):
    checks.check_storing(dtype)


def test_a_slot_beyond_the_cache_is_refused():
    with pytest.raises(ValueError, match="do not fit"):
        rowwise.store(*torch.ones(2, 1, 3, 20), torch.zeros(6, 3, 4, 40), np.array([24]))


@for_both_types
@pytest.mark.parametrize("zero_centered", [False, True])
def test_the_norm_and_its_gradient_equal_pytorchs(dtype, zero_centered):
    checks.check_rms_norm(dtype, zero_centered)


@for_both_types
def test_swiglu_and_its_gradients_equal_pytorchs(dtype):
    checks.check_swiglu(dtype)


@for_both_types
def test_rotation_has_pytorchs_bits(dtype):
    checks.check_rotation(dtype)


@for_both_types
def test_a_sum_of_rows_leaves_out_those_of_other_ranks(dtype):
    checks.check_sum_of_rows(dtype)


def test_logprobs_entropy_and_their_gradient_equal_pytorchs():
    checks.check_logprobs_and_entropy()


def test_a_draw_inverts_the_softmaxs_distribution_function():
    checks.check_drawing()


def test_a_masked_logit_counts_for_nothing_and_a_nan_spreads():
    logits = torch.zeros(2, 100)
    logits[:, 4:] = -torch.inf
    logits[1, 50] = torch.nan
    logprobs, _ = rowwise.logprobs_and_entropy(logits, torch.tensor([1, 1]), 1.0)
    assert logprobs[0].item() == pytest.approx(np.log(1 / 4))
    assert logprobs[1].isnan()


def test_a_cached_kernel_is_compiled_again_when_another_of_the_packages_files_changes(tmp_path):
    package = tmp_path / "postrain" / "cpu_kernels"
    shutil.copytree(Path(cpu_kernels.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package.parent / "__init__.py").touch()
    (package / "probe.py").write_text(
        "from postrain.cpu_kernels import floats, launch, value\n"
        "def body(block):\n"
        "    floats.longs(floats.longs(block)[3])[0] = value.VALUE\n"
        "KERNEL = launch.Kernel(body, int)\n"
    )
    script = "from postrain.cpu_kernels.probe import KERNEL; import numpy; out = numpy.zeros(1, int)\n"
    script += "KERNEL([out.ctypes.data], 0, 0); print(out[0])"
    for value in ("1", "22"):
        (package / "value.py").write_text(f"VALUE = {value}\n")
        assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == value
