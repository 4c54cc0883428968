import pytest

from tests.simulated_gpu.device.environment import B200, H100, Node
from tests.support.commands import passing_doctor

pytestmark = pytest.mark.simulated_gpu


@pytest.mark.parametrize(("card", "architecture"), [(H100, "sm_90"), (B200, "sm_100")], ids=["H100", "B200"])
def test_without_arguments_the_doctor_finds_the_gpu_and_passes_on_it(driver, tmp_path, card, architecture):
    page = passing_doctor(tmp_path, **Node(driver, tmp_path / "nodes/node", card, count=1).environment())
    assert f"1 x {card.name} ({architecture}" in page
    assert "tiny-qwen, 2 layers in bfloat16" in page
    assert "1 trainer and 1 sampler ranks on GPU 0" in page
