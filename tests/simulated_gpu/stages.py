"""SFT of GLM-5.2's first layers from the command line, and distillation from its result, on 8 simulated B200s."""

import math

import pytest

from tests.simulated_gpu.device.environment import B200, Node
from tests.simulated_gpu.runs import require_learning, train
from tests.support.commands import lines

LAYERS = "model.layers=4"


def check_sft(driver, glm, folder):
    """A simulated logprob falls by 1 for each LoRA product that is not zero, so the first update raises the loss."""
    node = Node(driver, folder / "node", B200, 8, engine_ranks=8)
    run = train(folder / "job", node.environment(), "glm_nvfp4", glm, LAYERS, "algo.loss=sft", "run.steps=2")
    before, first, second = run.steps
    assert 1 <= before["eval/loss"] < 2
    assert 1 <= first["loss"] < 2 < second["loss"]
    assert second["eval/loss"] == pytest.approx(second["loss"], abs=1)
    assert first["grad_norm"] > 0
    audits = run.memory["after_first_step"]
    assert all(name.startswith("trainer") for name in audits)
    assert audits["trainer-0"]["base_bytes"] == pytest.approx(audits["trainer-0"]["planned_base_bytes"], rel=0.02)
    assert node.peak_bytes() <= max(run.memory["plan"]["device_bytes"].values())
    return run


def check_distillation(driver, glm, teacher, folder):
    """`teacher/kl` is the teacher's number of LoRA products less the student's, which begins with none."""
    node = Node(driver, folder / "node", B200, 8, engine_ranks=8)
    settings = (LAYERS, "run.steps=2", f"teacher.adapter={teacher.folder}", "reward.fn=null")
    run = train(folder / "job", node.environment(), "glm_nvfp4", glm, *settings)
    require_learning(run, steps=2, scored=False)
    taught = teacher.steps[-1]["eval/loss"] - teacher.steps[0]["eval/loss"]
    learned = math.floor(-1 - lines(run.folder / "samples/step_000002.jsonl")[0]["logprobs"][0])
    assert min(taught, learned) > 1
    assert [line["teacher/kl"] for line in run.steps[1:]] == pytest.approx([taught, taught - learned])
    held = run.memory["after_first_step"]["trainer-0"]["bytes"]
    assert held["frozen adapters"] == run.memory["plan"]["trainer"]["phases"]["train"]["frozen adapters"]
    assert node.peak_bytes() <= max(run.memory["plan"]["device_bytes"].values())
