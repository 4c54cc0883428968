from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

from postrain.config import Config, changed
from postrain.errors import PostrainError
from postrain.orchestrator.checks.serving import check_serving, served_share
from postrain.samples import Completion


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_the_served_share_survives_rounding_and_changed_routes(share):
    random = np.random.default_rng(0)
    wanted = random.normal(size=48)
    got = share * wanted + 0.05 * random.normal(size=48)
    got[:4] += 5
    assert served_share(wanted, got) == pytest.approx(share, abs=0.05)


def test_an_effect_of_the_right_size_on_the_wrong_tokens_is_not_served():
    wanted = np.random.default_rng(0).normal(size=48)
    assert served_share(wanted, wanted[::-1]) < 0.4


class DataParallelEngines:
    """Engines with tp=2 and dp=4, in which a probe adds its size to every logprob, but for the fault."""

    training = nullcontext

    def __init__(self, fault):
        self.fault = fault
        self.size = 0.0
        self.weight_sync = SimpleNamespace(push=self.push)
        self.trainers = SimpleNamespace(score=self.score_samples)
        self.samplers = SimpleNamespace(score=self.score_texts, replicas=[self])

    def push(self, _version, probe):
        _, self.size = probe

    def score_samples(self, samples, probe):
        return [[probe[1] - token for token in sample.completion.ids] for sample in samples]

    def score_texts(self, texts):
        sizes = [0.0 if self.fault == "prefill" and rank // 2 == 2 else self.size for rank in range(8)]
        served = [0.5 if self.fault == "one text" and ids[0] == 1 else 1 for ids in texts]
        pairs = list(zip(texts, served, strict=True))
        return [[[share * size - token for token in ids[1:]] for ids, share in pairs] for size in sizes]

    def generate_all(self, requests, decoding):
        some_are_idle = len({request.group % 4 for request in requests}) < 4
        completions = []
        for request in requests:
            lost = (self.fault == "decode" and request.group == 3) or (self.fault == "idle" and some_are_idle)
            ids = [request.seed + request.group] * decoding.max_tokens
            completions.append(Completion(ids, [(not lost) * self.size - token for token in ids], "length", -1))
        return completions


def serve(fault):
    job = MagicMock(config=changed(Config(), {"model.dtype": "float32", "rollout.tp": 2, "rollout.dp": 4}))
    job.model.spec.targets = ["experts"]
    job.model.architecture.attention.min_test_context.return_value = 0
    job.task.prompts.draw.return_value.prompts = [SimpleNamespace(ids=[1, 2, 3])]
    return check_serving(job, DataParallelEngines(fault))


@pytest.mark.parametrize("noise", [None, "one text"])
def test_data_parallel_ranks_that_serve_the_adapter_pass_with_texts_of_their_own(noise):
    assert [served.share for served in serve(noise)] == pytest.approx([1, 1])


@pytest.mark.parametrize(
    ("fault", "where"), [("prefill", "prefill.*rank 2"), ("decode", "decode.*rank 3"), ("idle", "decode")]
)
def test_any_data_parallel_rank_that_drops_the_adapter_fails_the_check(fault, where):
    with pytest.raises(PostrainError, match=f"does not serve the adapter on experts: in {where}"):
        serve(fault)
