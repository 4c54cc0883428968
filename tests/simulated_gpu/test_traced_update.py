import pytest

from benchmarks.traced_update import seconds, trace_pack

pytestmark = pytest.mark.simulated_gpu


def test_a_rank_does_an_eighth_of_sparse_attention_and_a_glm_update_is_estimated_within_seven_minutes():
    packs, work = trace_pack()
    one_pass = 78 * 16384 * 64 * 2048  # layers, tokens, heads and keys
    assert work["attention forward rows x heads x keys"].total() == 2 * one_pass / 8
    assert work["attention backward rows x heads x keys"].total() == one_pass / 8
    # The samples share a prompt of 256 tokens, and each segment is scored against its own context.
    pairs = 256**2 + sum((length - 256) * length for length in (6000, 6000, 4384))
    assert work["indexer scores"].total() == 21 * pairs / 8  # 21 layers have an indexer
    assert packs * max(seconds(work)) <= 7 * 60
