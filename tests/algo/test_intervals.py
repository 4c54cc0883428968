import sys
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
from scipy.stats import binomtest, bootstrap

from postrain.algo.intervals import mean_reward, paired_difference, pass_at


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    want = fmean(any(i < count for i in subset) for count in (0, 2, 5) for subset in combinations(range(6), 3))
    assert pass_at(3, [0, 2, 5], 6).value == pytest.approx(want)


@pytest.mark.parametrize("right", [0, 7])
def test_one_sample_for_each_prompt_gives_wilsons_interval(right):
    want = tuple(binomtest(right, 20).proportion_ci(method="wilson"))
    assert mean_reward([[float(i < right)] for i in range(20)])[1:] == pytest.approx(want, abs=1e-9)


def test_other_rewards_give_the_percentile_bootstrap():
    rewards = np.random.default_rng(1).normal(size=31)
    want = bootstrap([rewards], np.mean, n_resamples=2000, method="percentile", rng=np.random.default_rng(0))
    assert mean_reward(rewards[:, None].tolist())[1:] == pytest.approx(tuple(want.confidence_interval), abs=1e-12)


def test_one_prompt_has_an_interval_too():
    assert mean_reward([[0.25, 0.75]]) == (0.5, 0.5, 0.5)


def test_copies_of_a_sample_do_not_narrow_the_interval():
    rewards = np.random.default_rng(0).normal(size=200)
    _, low, high = mean_reward([[reward] * 8 for reward in rewards])
    assert high - low == pytest.approx(2 * 1.96 * rewards.std() / 200**0.5, rel=0.1)


def test_copies_of_a_prompt_give_the_interval_of_the_distinct_prompts():
    rewards = [[reward] for reward in np.random.default_rng(0).normal(size=30)]
    assert mean_reward(rewards * 32, [*range(30)] * 32) == pytest.approx(mean_reward(rewards))
    passed = [0, 1, 4] * 10
    assert pass_at(2, passed * 32, 4, [*range(30)] * 32) == pytest.approx(pass_at(2, passed, 4))


@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_an_interval_covers_the_truth_when_some_prompts_have_more_copies(scale, monkeypatch):
    monkeypatch.setattr("postrain.algo.intervals._RESAMPLES", 200)
    generator = np.random.default_rng(0)
    prompts = np.repeat(range(60), [1, 12] * 30)
    covered = 0
    for _ in range(60):
        rewards = scale * (generator.random(60) < 0.4)[prompts]
        value, low, high = mean_reward(rewards[:, None].tolist(), prompts.tolist())
        assert value == pytest.approx(rewards.mean())
        covered += low < scale * 0.4 < high
    assert covered >= 52


def test_the_lowest_rewards_that_a_float_can_hold_have_a_mean():
    lowest = -sys.float_info.max
    assert mean_reward([[lowest, lowest], [0.5, 0.5]] * 4).value == pytest.approx(lowest / 2)


def test_the_paired_interval_of_right_or_wrong_answers_is_bonett_and_prices():
    gains, losses, same = 12, 3, 45
    pairs = [(1.0, 0.0)] * gains + [(0.0, 1.0)] * losses + [(1.0, 1.0)] * same
    up, down = (gains + 1) / 62, (losses + 1) / 62
    half = 1.959964 * ((up + down - (up - down) ** 2) / 62) ** 0.5
    own, others = ([[pair[side]] for pair in pairs] for side in range(2))
    assert paired_difference(own, others) == pytest.approx((9 / 60, up - down - half, up - down + half))
    copies = paired_difference(own * 5, others * 5, [*range(60)] * 5)
    assert copies == pytest.approx(paired_difference(own, others))
    assert paired_difference(own, own).low < 0 < paired_difference(own, own).high


@pytest.mark.parametrize("is_binary", [True, False])
def test_the_paired_interval_covers_the_true_difference_and_is_narrower_than_each_alone(is_binary):
    random = np.random.default_rng(0)
    covered = []
    for _ in range(400 if is_binary else 60):
        ease = random.choice([0.02, 0.88], (60, 1))  # which both policies share
        own, others = (
            (random.random((60, 4)) < chance if is_binary else chance + 0.1 * random.normal(size=(60, 4))) * 1.0
            for chance in (ease + 0.1, ease)
        )
        found = paired_difference(own.tolist(), others.tolist())
        covered.append(found.low <= 0.1 <= found.high)
    alone = mean_reward(own.tolist())
    assert np.mean(covered) >= 0.9
    assert found.high - found.low < alone.high - alone.low
