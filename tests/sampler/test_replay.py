"""On a CPU, the sampler replays its decoding steps, which must give the bits that running the model does."""

import numpy as np
import pytest
import torch

from postrain.samples import Decoding, Request
from tests.support.models import make_config, random_adapter, spec_for
from tests.support.ranks import on_samplers

# They end at different steps. The fourth grows past the room that its first graph has for keys, and then the last
# goes on alone in that room.
REQUESTS = {
    number: (Request(list(range(5 + number, 5 + number + prompt)), number), Decoding(1.0, 1.0, length, ()))
    for number, (prompt, length) in enumerate([(3, 9), (20, 20), (7, 21), (122, 26), (4, 120)])
}


@pytest.mark.parametrize(
    ("family", "form", "dtype"),
    [
        ("granite", "experts", "bfloat16"),
        ("qwen", "nvidia", "float32"),
        ("glm4", "bf16", "float32"),
        ("minimax-m2.5", "published", "float32"),
    ],
)
def test_replayed_steps_give_the_same_tokens_logprobs_and_routes(models, tmp_path, family, form, dtype):
    folder = models(family, form)
    config = make_config(
        family,
        model__dtype=dtype,
        algo__routing_replay=True,
        rollout__max_prompt_tokens=122,
        rollout__max_tokens=120,
    )
    adapters = [random_adapter(spec_for(folder, config), seed=seed) for seed in range(2)]
    adapters = [{name: factor.to(getattr(torch, dtype)) for name, factor in each.items()} for each in adapters]
    (found,) = on_samplers("sample_with_and_without_replay", config, folder, adapters, REQUESTS, tmp_path)
    assert found["replays"] >= 130, found["obstacle"]  # of 138 steps, so also those after a request has ended
    for replayed, plain in zip(found["with"], found["without"], strict=True):
        assert (replayed.ids, replayed.logprobs) == (plain.ids, plain.logprobs)
        assert plain.routes.any()
        assert np.array_equal(replayed.routes, plain.routes)
