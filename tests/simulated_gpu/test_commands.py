"""Commands on a machine that has one H100."""

import pytest

from tests.simulated_gpu.device.environment import H100, Node
from tests.support.commands import NO_CHECKS, command

pytestmark = pytest.mark.simulated_gpu


@pytest.fixture
def card(driver, tmp_path):
    return Node(driver, tmp_path / "node", H100, 1).environment()


def test_smoke_trains_on_the_cpu(card, tmp_path):
    output = command("postrain.run", "+experiment=smoke", "run.steps=1", *NO_CHECKS, cwd=tmp_path, **card)
    assert "on the CPU" in output
    assert "step 1/1" in output


def test_the_plan_is_for_the_card_that_is_there(card, qwen, tmp_path):
    settings = ("+experiment=qwen3_30b_nvfp4", f"model.path={qwen}", "memory.gpu=null", "memory.host_gb=200")
    output = command("postrain", "plan", *settings, cwd=tmp_path, **card)
    assert "Fullest GPU" in output
    assert f"The run fits the {H100.name} (86 GB)" in output


def test_a_layout_for_more_cards_is_refused(card, tmp_path):
    settings = ("+experiment=smoke", "cluster.device=cuda", "cluster.colocate=false")
    output = command("postrain.run", *settings, cwd=tmp_path, fails=True, **card)
    assert "needs 2 GPUs, and this machine has 1" in output
