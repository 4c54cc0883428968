"""`glm_nvfp4` starts on simulated B200s that are too small for its layout. Then its trainer copies some experts."""

import sys
from dataclasses import replace

import pytest
import ray

from postrain.errors import PostrainError
from postrain.hydra_config import load_config
from postrain.orchestrator.job import Job
from postrain.orchestrator.startup import launched
from tests.simulated_gpu.device.environment import B200, Node
from tests.simulated_gpu.runs import SMALL
from tests.support.cluster import write_parities
from tests.support.commands import command

pytestmark = pytest.mark.simulated_gpu
SETTINGS = ("+experiment=glm_nvfp4", "model.layers=4", "checks.serving=false", "checks.longest_step=false", *SMALL)


def break_the_sharing(model):
    def copy_one(host):
        from postrain.trainer.model import frozen_weights

        frozen = next(frozen for frozen in frozen_weights(host._engine.model) if frozen.mapped)
        frozen.mapped = replace(frozen.mapped, scales=frozen.mapped.scales.clone())

    job = Job(load_config([*SETTINGS, f"model.path={model}", "run.dir=run"]))
    with launched(job) as running:
        running.audit(job, "while_shared")
        print(f"Audited with tp {job.config.rollout.tp} and dp {job.config.rollout.dp}")
        ray.get(running.engines.trainers.actors[0].handle.__ray_call__.remote(copy_one))
        try:
            running.audit(job, "after_the_copy")
        except PostrainError as error:
            print(f"Refused: {error}")


@pytest.fixture(scope="module")
def output(driver, glm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("startup")
    write_parities(folder / "sums.jsonl")
    card = replace(B200, bytes=28 * 10**9)  # four layers need 31 GB with rollout.dp=8, and 24 GB with rollout.tp=8
    environment = Node(driver, folder / "node", card, 8, engine_ranks=8).environment()
    return command("tests.simulated_gpu.test_startup", glm, cwd=folder, timeout=3000, **environment)


def test_the_sampler_falls_back_to_tensor_parallelism_and_passes_the_audit(output):
    assert "does not fit, so the run uses rollout.tp=8 rollout.dp=1" in output
    assert "Audited with tp 8 and dp 1" in output


def test_the_audit_fails_once_the_trainer_has_copied_a_mapped_tensor(output):
    assert "Refused: trainer-0 and rollout-0-0 should hold one copy of model.layers.3.mlp.experts.gate_proj" in output


if __name__ == "__main__":
    break_the_sharing(sys.argv[1])
