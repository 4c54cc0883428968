"""A rehearsal of `qwen3_6_35b_nvfp4` on a simulated H100: DeltaNet, FP8 attention and an NVFP4 head."""

import pytest

from tests.simulated_gpu import checkpoints
from tests.simulated_gpu.device.environment import H100, Node
from tests.simulated_gpu.runs import require_learning, train

pytestmark = pytest.mark.simulated_gpu
RECIPE = "qwen3_6_35b_nvfp4"


def test_it_passes_its_checks_and_trains_with_no_weight_held_in_16_bits_that_is_stored_in_fewer(driver, tmp_path):
    model = checkpoints.write_for_recipe(tmp_path / "model", RECIPE, layers=4)
    node = Node(driver, tmp_path / "node", H100, 1)
    run = train(tmp_path / "job", node.environment(), RECIPE, model, "run.rehearsal=true")
    require_learning(run, steps=2)
    assert node.peak_bytes() <= max(run.memory["plan"]["device_bytes"].values())
    embedding = 248320 * 2048 * 2
    for process in ("trainer-0", "rollout-0-0"):
        held = run.memory["after_first_step"][process]["bytes"]
        assert held["unquantized base"] == pytest.approx(embedding, rel=0.01)
        assert "copies of weights" not in held
