"""The GLM-5.2 recipes from the command line, with the layers of a rehearsal, on simulated nodes of 8 B200s."""

import shutil

import pytest

from tests.simulated_gpu.device.environment import B200, Node
from tests.simulated_gpu.runs import require_learning, train
from tests.support.cluster import ray_cluster

pytestmark = pytest.mark.simulated_gpu


@pytest.fixture(scope="module")
def rehearsal(driver, glm, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("rehearsal")
    node = Node(driver, scratch / "node", B200, 8, engine_ranks=8)
    return train(scratch / "job", node.environment(), "glm_nvfp4", glm, "run.rehearsal=true"), node


def test_the_rehearsal_passes_its_checks_and_trains_on_one_node(rehearsal):
    run, node = rehearsal
    require_learning(run, steps=2)
    assert node.peak_bytes() <= max(run.memory["plan"]["device_bytes"].values())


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
