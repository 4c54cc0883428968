"""`qwen3_30b_nvfp4` from the command line, with two layers, on simulated H100s."""

import shutil

import pytest

from tests.simulated_gpu.device.environment import H100, Node
from tests.simulated_gpu.runs import require_learning, train

pytestmark = pytest.mark.simulated_gpu
RECIPE = "qwen3_30b_nvfp4"
RESUMING = ("model.layers=2", "run.steps=3")


@pytest.fixture(scope="module")
def first(driver, qwen, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("first")
    node = Node(driver, scratch / "node", H100, 1)
    return train(scratch / "job", node.environment(), RECIPE, qwen, "model.layers=2", "run.steps=2"), node


def test_it_passes_its_checks_and_trains_on_one_card(first):
    run, node = first
    require_learning(run, steps=2)
    assert node.peak_bytes() <= max(run.memory["plan"]["device_bytes"].values())
    assert run.cache_bytes == run.memory["plan"]["rollout"]["kv_cache_bytes"]


def test_it_resumes_with_offload_on_a_card_that_has_less_free_than_planned(first, driver, qwen, tmp_path):
    shutil.copytree(first[0].folder, tmp_path / "job/run")
    node = Node(driver, tmp_path / "node", H100, 1)
    node.occupy(H100.bytes - 10**10)
    run = train(tmp_path / "job", node.environment(), RECIPE, qwen, *RESUMING, "cluster.offload=true")
    assert "Resuming from" in run.output
    require_learning(run, steps=3)
    assert run.cache_bytes < run.memory["plan"]["rollout"]["kv_cache_bytes"] / 2
