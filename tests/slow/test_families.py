"""The newer families from the command line: on a CPU with tiny models, and their recipes on simulated GPUs."""

import pytest

from tests.models.test_published import FAMILIES
from tests.simulated_gpu import checkpoints
from tests.simulated_gpu.device.environment import B200, Node, build_driver
from tests.simulated_gpu.runs import require_learning, train
from tests.support.commands import lines, smoke
from tests.support.models import ALL_TARGETS

TWO_RANKS = ("trainer.workers=2", "trainer.tp=2", "trainer.ep=2", "rollout.tp=2", "rollout.expert_parallel=true")


@pytest.mark.parametrize("family", FAMILIES)
def test_it_learns_the_smoke_task_across_a_resume_at_another_layout(models, tmp_path, family):
    run = tmp_path / "run"
    settings = (f"model.path={models(family, 'published')}", f"lora.targets=[{','.join(ALL_TARGETS[family])}]")
    smoke(run, *settings, "run.steps=23")
    assert "Resuming from" in smoke(run, *settings, *TWO_RANKS, "run.steps=24")
    before, *steps = lines(run / "metrics.jsonl")
    print(family, before["eval/reward"], steps[-1]["eval/reward"], max(line["mismatch/abs"] for line in steps))
    assert steps[-1]["eval/reward"] > before["eval/reward"] + 0.25
    assert max(line["mismatch/abs"] for line in steps) < 1e-4


def test_kimis_recipe_trains_on_six_simulated_b200s(tmp_path):
    (tmp_path / "driver").mkdir()
    node = Node(build_driver(tmp_path / "driver"), tmp_path / "node", B200, 6, engine_ranks=6)
    model = checkpoints.write_for_recipe(tmp_path / "model", "kimi_k2_6_nvfp4", layers=3)
    checkpoints.prefer_first_experts(model)
    run = train(tmp_path / "job", node.environment(), "kimi_k2_6_nvfp4", model, "run.rehearsal=true")
    require_learning(run, steps=2)
    assert node.peak_bytes() <= max(run.memory["plan"]["device_bytes"].values())
