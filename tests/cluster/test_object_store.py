"""A step's routes are on the host once, and a trainer rank copies only what a layer needs."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import ray

from postrain.cluster.object_store import stored
from postrain.cluster.start import connected
from postrain.orchestrator.collector import Collector
from postrain.samples import Completion, Sample
from postrain.tasks.task import Task
from postrain.trainer.packing import build_pack
from tests.support.models import make_config
from tests.support.tasks import CLEAN

TOKENS = 500
LAYERS = 300
TOP_K = 8
EPISODES = 12
STEP_BYTES = EPISODES * TOKENS * LAYERS * TOP_K


def routes_for(prompt_ids, seed):
    return np.random.default_rng(seed).integers(256, size=(len(prompt_ids) + TOKENS - 1, LAYERS, TOP_K), dtype=np.uint8)


class Replica:
    """Ends one request in each call. A completion's logprobs are its seed, from which its routes follow."""

    def clear(self, _check_stop):
        self.running = {}

    def generate(self, new, *_):
        self.running |= new
        number, (request, _) = self.running.popitem()
        routes = routes_for(request.prompt_ids, request.seed)
        return {number: Completion([65] * TOKENS, [request.seed] * TOKENS, "length", 0, routes)}


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def collector(models, tmp_path_factory):
    (rows := tmp_path_factory.mktemp("rows") / "rows.jsonl").write_text(CLEAN)
    config = make_config(data__train=str(rows), rollout__prompts_per_step=3, rollout__group_size=4)
    task = Task(config, models("glm", "experts"))
    with connected(None, 1):
        yield Collector(config, task, [Replica()])
    task.reward.close()


def test_routes_reach_a_layer_without_a_second_copy_in_the_driver_the_store_or_the_trainer(collector):
    batch, in_driver = peak_bytes(lambda: collector.collect(1, 0, 0))
    assert in_driver < STEP_BYTES / 2
    reference = stored([Sample(each.prompt.ids, each.completion, 1.0) for group in batch.groups for each in group])
    assert ray.experimental.get_object_locations([reference])[reference]["object_size"] < STEP_BYTES / 50

    samples = ray.get(reference)
    trees = [[index] for index in range(EPISODES)]
    got, in_trainer = peak_bytes(lambda: build_pack(samples, trees, False, 1, "cpu").routes_in(layer=7))
    assert in_trainer < STEP_BYTES / 10
    want = np.concatenate([routes_for(each.prompt_ids, each.completion.logprobs[0])[:, 7] for each in samples])
    assert got.tolist() == want.tolist()


def test_an_evaluation_keeps_no_routes(collector):
    prompts = collector.task.prompts.draw(0, 2).prompts
    groups = collector.sample_groups(prompts, 1, 1.0, "eval", SimpleNamespace(), {})
    assert [episode.completion.routes for (episode,) in groups] == [None, None]
