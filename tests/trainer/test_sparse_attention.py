"""Sparse attention split by tokens, on the calls that a GPU makes. test_parity.py has the path without kernels."""

import pytest

from tests.support.models import make_config, random_adapter, random_samples, spec_for
from tests.support.parity import assert_matches_in_float32, expected
from tests.support.ranks import on_trainers
from tests.trainer.test_layouts import assert_close

LENGTHS = ((116, 12), (70, 12), (6, 2))  # one pack: two sequences with more keys than attention keeps, and padding
PADDING_PAIRS = 6  # of three tokens
# All begin with the same three tokens, whose six pairs count once.
CAUSAL_PAIRS = (
    sum((prompt + completion - 1) * (prompt + completion) // 2 for prompt, completion in LENGTHS)
    - 2 * 6
    + PADDING_PAIRS
)


@pytest.fixture(scope="module")
def setting(models):
    """The model's folder, a config for each number of ranks, an adapter and the samples."""
    folder = models("unrouted_glm", "experts")
    settings = {"rollout__max_prompt_tokens": 120, "trainer__micro_batch_tokens": 256, "trainer__recompute": True}
    configs = {tp: make_config(trainer__workers=tp, trainer__tp=tp, **settings) for tp in (1, 4)}
    return folder, configs, random_adapter(spec_for(folder, configs[1])), random_samples(LENGTHS)


@pytest.fixture(scope="module")
def ranks(setting):
    folder, configs, adapter, samples = setting
    return on_trainers("step_on_sparse_kernels", configs[4], folder, adapter, samples)


def test_the_fused_path_on_four_ranks_matches_transformers_and_one_worker_without_kernels(setting, ranks):
    folder, configs, adapter, samples = setting
    assert_matches_in_float32(ranks[0], expected(folder, configs[4], adapter, samples))
    (alone,) = on_trainers("one_step", configs[1], folder, adapter, samples)
    assert_close(ranks[0]["gradients"], alone["gradients"], 1e-5)


def test_with_recomputation_attention_runs_forward_twice_and_each_indexer_once(setting, ranks):
    folder, configs, *_ = setting
    has_indexer = spec_for(folder, configs[1]).architecture.attention.has_indexer
    assert not all(has_indexer)
    for rank in ranks:
        assert rank["launched"] == len(has_indexer) * ["forward"] + len(has_indexer) * ["forward", "backward"]
    assert sum(sum(rank["indexer_pairs"]) for rank in ranks) == sum(has_indexer) * CAUSAL_PAIRS


def test_the_ranks_share_the_indexers_work_evenly(ranks):
    pairs = [sum(rank["indexer_pairs"]) for rank in ranks]
    assert pairs == pytest.approx(4 * [sum(pairs) / 4], rel=0.03)
