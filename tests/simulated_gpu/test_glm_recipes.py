"""The GLM-5.2 recipes from the command line, with the layers of a rehearsal, on simulated nodes of 8 B200s."""

import shutil
from itertools import product

import pytest

from tests.simulated_gpu.device.environment import B200, Node
from tests.simulated_gpu.runs import require_learning, train
from tests.support.cluster import ray_cluster

pytestmark = pytest.mark.simulated_gpu
PROCESSES = {"trainer": "trainer-0", "rollout": "rollout-0-0"}


@pytest.fixture(scope="module")
def rehearsal(driver, glm, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("rehearsal")
    node = Node(driver, scratch / "node", B200, 8, engine_ranks=8)
    return train(scratch / "job", node.environment(), "glm_nvfp4", glm, "run.rehearsal=true"), node


def test_the_rehearsal_passes_its_checks_and_trains_on_one_node(rehearsal):
    run, node = rehearsal
    require_learning(run, steps=2)
    assert node.peak_bytes() <= max(run.memory["plan"]["device_bytes"].values())


def test_both_engines_together_hold_what_is_planned_with_the_experts_once(rehearsal):
    run, _ = rehearsal
    plan = run.memory["plan"]
    held = {side: run.memory["after_first_step"][name]["bytes"] for side, name in PROCESSES.items()}
    experts = 2 * 32 * 3 * 6144 * 2048 * 9 // 16  # a rank's, in the rehearsal's two layers that have any
    assert held["trainer"]["shared with the sampler"] == pytest.approx(experts, rel=0.001)
    assert sum(held[side].get("packed base", 0) for side in PROCESSES) == pytest.approx(experts, rel=0.001)
    for side, kind in product(PROCESSES, ("unquantized base", "adapter", "optimizer", "KV cache")):
        assert held[side].get(kind, 0) == pytest.approx(plan[side]["phases"]["rollout"].get(kind, 0), rel=0.02), kind
    assert plan["rollout"]["kv_cache_sequences"] == 8 * 8  # a group on each DP rank


def test_it_resumes_on_two_nodes(rehearsal, driver, glm, tmp_path):
    shutil.copytree(rehearsal[0].folder, tmp_path / "job/run")
    nodes = [Node(driver, tmp_path / "network" / name, B200, 8, engine_ranks=8) for name in ("head", "worker")]
    settings = ("model.layers=5", "run.steps=3")
    with ray_cluster([node.environment() for node in nodes]) as (address, shared):
        environment = nodes[0].environment() | shared
        run = train(tmp_path / "job", environment, "glm_nvfp4_2node", glm, f"cluster.address={address}", *settings)
    assert "Resuming from" in run.output
    require_learning(run, steps=3)
    base = run.memory["plan"]["trainer"]["base_bytes"]
    assert all(node.peak_bytes() > base for node in nodes)
