import pytest

from tests.simulated_gpu.device.environment import H100, Node
from tests.support.commands import passing_doctor

pytestmark = pytest.mark.simulated_gpu


def test_without_arguments_the_doctor_finds_the_gpu_and_passes_on_it(driver, tmp_path):
    page = passing_doctor(tmp_path, **Node(driver, tmp_path / "nodes/node", H100, count=1).environment())
    assert f"1 x {H100.name} (sm_90" in page
    assert "tiny-qwen, 2 layers in bfloat16" in page
    assert "1 trainer and 1 sampler ranks on GPU 0" in page
