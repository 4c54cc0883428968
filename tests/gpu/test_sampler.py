"""The sampler on one GPU against transformers, before and after it has released the GPU. This file needs vLLM."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from postrain.memory.footprint import ModelFootprint
from postrain.models.weights import BaseWeights
from postrain.samples import Decoding, Request
from tests.support.models import make_config, random_adapter, random_samples, spec_for
from tests.support.parity import sampling_error
from tests.support.ranks import KV_CACHE_BYTES, on_samplers

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]
REQUESTS = [Request(sample.prompt_ids, seed) for seed, sample in enumerate(random_samples())]
DECODING = Decoding(temperature=0.7, top_p=1.0, max_tokens=12, stop_ids=())
SETTINGS = {
    "in_place": {"lora__expert_layout": "per_expert"},
    "offloaded": {"lora__expert_layout": "shared_outer", "cluster__offload": True, "algo__routing_replay": True},
}


@pytest.fixture(scope="module", params=SETTINGS)
def run(request, models):
    """One engine, in a process of its own."""
    folder = models("wide", "all")
    sizes = {"rollout__max_sequences": 8, "rollout__batch_tokens": 64}  # the prompts are cut into chunks
    config = make_config("qwen", model__dtype="bfloat16", **sizes, **SETTINGS[request.param])
    spec = spec_for(folder, config)
    adapters = [{name: (value / 2).bfloat16() for name, value in random_adapter(spec, s).items()} for s in range(2)]
    (result,) = on_samplers("sample_around_a_release", config, folder, *adapters, REQUESTS, DECODING, device="cuda:0")
    base = BaseWeights(folder)
    state = ModelFootprint(config, base.architecture, base.weight_format, gpu=True).rollout_state()
    planned = state["packed base"] + state["unquantized base"]
    return SimpleNamespace(folder=folder, config=config, spec=spec, adapters=adapters, planned=planned, **result)


@pytest.mark.parametrize(("moment", "served"), [("before", 0), ("after", 0), ("swapped", 1)])
def test_the_logprobs_are_close_to_transformers(run, moment, served):
    """The median leaves out the few tokens whose experts bfloat16 changes."""
    exact = [{name: value.float() for name, value in adapter.items()} for adapter in run.adapters]
    completions = getattr(run, moment)
    errors = [sampling_error(run.folder, run.spec, each, REQUESTS, completions, DECODING).median() for each in exact]
    assert errors[served] < 0.05, "the values differ from transformers'"
    assert errors[1 - served] > 0.15


def test_a_release_frees_the_cache_and_with_offloading_the_weights(run):
    assert run.freed >= 0.9 * KV_CACHE_BYTES + (run.planned if run.config.cluster.offload else 0)


def test_every_request_is_answered_after_a_release(run):
    for completions, version in ((run.before, 0), (run.after, 0), (run.swapped, 1)):
        assert [(len(each.ids), each.policy_version) for each in completions] == [(12, version)] * len(REQUESTS)
        if run.config.algo.routing_replay:
            assert [len(each.routes) for each in completions] == [len(each.prompt_ids) + 11 for each in REQUESTS]


def test_a_pause_returns_the_tokens_so_far_with_their_routes(run):
    assert run.paused
    for number, part in run.paused.items():
        assert 0 < len(part.ids) == len(part.logprobs) < 12
        if run.config.algo.routing_replay:
            assert len(part.routes) == len(REQUESTS[number].prompt_ids) + len(part.ids) - 1


def test_the_audit_finds_the_planned_bytes_and_no_copy(run):
    assert run.audit.copies == []
    assert run.audit.base_bytes == pytest.approx(run.planned, rel=0.02)
