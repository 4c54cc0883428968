"""Data-parallel attention against transformers, in float32, with a non-zero adapter and with routes."""

from dataclasses import replace

import pytest
import torch

from postrain.samples import Decoding, Request, Sample
from tests.support.models import make_config, random_adapter, random_samples, spec_for
from tests.support.parity import sampling_error
from tests.support.ranks import on_samplers, on_trainers
from tests.support.reference import per_expert_names, reference_for

PROMPTS = [random_samples()[i].prompt_ids for i in (0, 3, 4)]  # of 30, 5 and 40 tokens
GROUPS = [Request(prompt, 2 * group + i, group) for group, prompt in enumerate(PROMPTS) for i in range(2)]
BATCHES = {"three groups": GROUPS, "only the first rank": GROUPS[4:], "only the second rank": GROUPS[2:4]}
DECODING = Decoding(temperature=0.7, top_p=1.0, max_tokens=8, stop_ids=tuple(range(0, 261, 9)))
CHUNKED = {"rollout__batch_tokens": 32, "rollout__max_sequences": 8}  # a rank may still prefill while another decodes


def with_replay(family, **settings):
    return make_config(family, algo__routing_replay=True, **settings)


@pytest.fixture(scope="module", params=[("glm", 1, "per_expert"), ("granite", 2, "shared_outer")], ids=str)
def run(request, models):
    family, tp, layout = request.param
    folder = models(family, "experts")
    config = with_replay(family, rollout__dp=2, rollout__tp=tp, lora__expert_layout=layout, **CHUNKED)
    spec = spec_for(folder, config)
    adapter = random_adapter(spec)
    ranks = on_samplers("sample_unevenly", config, folder, adapter, BATCHES, DECODING)
    return {"family": family, "tp": tp, "folder": folder, "spec": spec, "adapter": adapter, "ranks": ranks}


def test_every_rank_gives_transformers_logprobs_however_the_work_is_spread(run):
    first, *others = (rank["batches"] for rank in run["ranks"])
    for name, requests in BATCHES.items():
        assert sampling_error(run["folder"], run["spec"], run["adapter"], requests, first[name], DECODING).max() < 1e-4
    assert all(other == first for other in others)
    pair = PROMPTS[0][:1], PROMPTS[0][1:]
    named = per_expert_names(run["spec"], run["adapter"])
    (want,) = reference_for(run["folder"]).logprobs([pair], named, run["spec"].scale)
    for rank in run["ranks"]:
        torch.testing.assert_close(torch.tensor(rank["score"]), want, atol=1e-4, rtol=0)


def test_a_group_stays_on_one_rank_and_the_ranks_return_together(run):
    whole = run["ranks"][0]["batches"]["three groups"]
    for index, rank in enumerate(run["ranks"]):
        own = [[0, 1, 4, 5], [2, 3]][index // run["tp"]]
        ended = {number: completion for call in rank["calls"] for number, completion in call.items()}
        assert ended == {number: whole[number] for number in own}
        assert all((completion.routes is not None) == (index % run["tp"] == 0) for completion in ended.values())
    assert all(map(any, zip(*(rank["calls"] for rank in run["ranks"]), strict=True)))
    assert len({rank["steps"] for rank in run["ranks"]}) == 1


def test_a_pause_returns_the_beginning_of_each_completion_that_has_begun(run):
    for rank in run["ranks"][:: run["tp"]]:
        assert rank["paused"][5]
        for number, part in [*rank["paused"][1].items(), *rank["paused"][5].items()]:
            whole = rank["unpaused"][number]
            count = len(part.ids)
            assert 0 < count < len(whole.ids)
            assert part.ids == whole.ids[:count]
            assert part.logprobs == pytest.approx(whole.logprobs[:count], abs=1e-5)
            assert part.routes.tolist() == whole.routes[: len(GROUPS[number].prompt_ids) + count - 1].tolist()
    assert 5 not in run["ranks"][0]["paused"][1]  # its prompt was still waiting


def test_a_dummy_batch_writes_nothing_into_the_cache(run):
    assert all(rank["cache_kept"] and all(rank["cache_kept"]) for rank in run["ranks"])


def test_the_ranks_go_on_after_only_one_has_diverged_and_after_a_release_with_requests_under_way(run):
    assert [rank["diverged"] for rank in run["ranks"]] == [False] * run["tp"] + [True] * run["tp"]
    for rank in run["ranks"]:
        assert rank["afterwards"] == rank["batches"]["three groups"]


@pytest.mark.parametrize("run", [("glm", 1, "per_expert")], ids=str, indirect=True)
def test_the_routes_replay_in_a_parallel_trainer_with_the_gradients_of_a_run_on_one_worker(run):
    def update(config, completions):
        pairs = zip(GROUPS, completions, strict=True)
        samples = [Sample(request.prompt_ids, each, 1.0 - request.seed / 2) for request, each in pairs]
        return on_trainers("gradients_under", config, run["folder"], run["adapter"], samples, [{}])[0][0]

    alone = with_replay("glm")
    requests = [replace(request, group=0) for request in GROUPS]
    ((sampled_alone,),) = on_samplers("sample", alone, run["folder"], [(run["adapter"], requests, DECODING)])
    want, _ = update(alone, sampled_alone)
    parallel = with_replay("glm", trainer__workers=2, trainer__tp=2, trainer__ep=2)
    got, metrics = update(parallel, run["ranks"][0]["batches"]["three groups"])
    assert metrics["mismatch/routes"] == 0
    assert metrics["mismatch/abs"] < 1e-5
    for name, gradient in want.items():
        assert (got[name] - gradient).norm() < 1e-5 * gradient.norm(), name
