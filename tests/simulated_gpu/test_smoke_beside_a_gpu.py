import pytest

from tests.simulated_gpu.device.environment import H100, Node
from tests.support.commands import NO_CHECKS, command

pytestmark = pytest.mark.simulated_gpu


def test_smoke_trains_on_the_cpu_of_a_machine_with_a_gpu(driver, tmp_path):
    environment = Node(driver, tmp_path / "node", H100, 1).environment()
    output = command("postrain.run", "+experiment=smoke", "run.steps=1", *NO_CHECKS, cwd=tmp_path, **environment)
    assert "on the CPU" in output
    assert "step 1/1" in output
