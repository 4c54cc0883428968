"""What each option of the objective does to a policy, by enumerating every group that the policy can sample."""

import math

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from tests.algo.table import COMPLETIONS, MAX_TOKENS, Table, chances, gradient, random_table, token_logprobs, visits

BASE = random_table(0)
POLICY = BASE + random_table(1, 0.7)
REWARDS = dict(zip(COMPLETIONS, (0.3, 1.0, 0.0, 0.6, 0.2, 0.9, -0.5), strict=True))
# With dr_grpo and groups of two, the expected update is this multiple of a true gradient: the baseline takes half.
UNBIASED = 1 / 2 / MAX_TOKENS
OBJECTIVES = [
    *({"algo__loss": name} for name in ("grpo", "dapo", "dr_grpo", "gspo", "cispo")),
    {"algo__normalize": "sequences", "algo__scale_advantages": False, "rollout__temperature": 0.5},
    {"algo__normalize": "constant", "trainer__skip_zero_advantage": False, "rollout__temperature": 1.6},
    {"rollout__top_p": 0.9, "algo__importance__mode": "truncate"},
]


def name_of(settings):
    return ",".join(f"{key.rpartition('__')[2]}={value}" for key, value in settings.items())


def true_kl(logits, temperature=1.0):
    own, base = (Categorical(chances((table / temperature).log_softmax(-1))) for table in (logits, BASE))
    return kl_divergence(own, base)


def true_reward(logits, reward=REWARDS.get):
    return chances(logits.log_softmax(-1)) @ logits.new_tensor([reward(ids) for ids in COMPLETIONS])


def cosine(one, other):
    return torch.cosine_similarity(one.flatten(), other.flatten(), dim=0).item()


def assert_close(got, want):
    assert want.norm() > 1e-3
    torch.testing.assert_close(got, want, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("settings", OBJECTIVES, ids=name_of)
@pytest.mark.parametrize("place", ["loss", "reward"])
@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_with_flat_rewards_the_kl_term_lowers_the_true_kl(estimator, place, settings):
    table = Table(POLICY, BASE, algo__kl__coef=0.1, algo__kl__estimator=estimator, algo__kl__place=place, **settings)
    temperature = table.config.rollout.temperature
    assert cosine(table.expected_update(), -gradient(lambda logits: true_kl(logits, temperature), POLICY)) > 0.5


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_a_kl_penalty_in_the_reward_follows_the_gradient_of_reward_less_kl(estimator):
    kl = {"algo__kl__coef": 0.7, "algo__kl__estimator": estimator, "algo__kl__place": "reward"}
    update = Table(POLICY, BASE, algo__loss="dr_grpo", **kl).expected_update(REWARDS.get)
    assert_close(update, UNBIASED * gradient(lambda logits: true_reward(logits) - 0.7 * true_kl(logits), POLICY))


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_a_kl_term_in_the_loss_pulls_each_visited_context_toward_the_base(estimator):
    def divergence(logits):
        own = Categorical(logits=logits)
        base = Categorical(logits=BASE)
        each = kl_divergence(base, own) if estimator == "k3" else kl_divergence(own, base)
        return visits(POLICY.log_softmax(-1)) @ each

    table = Table(POLICY, BASE, algo__loss="dr_grpo", algo__kl__coef=0.7, algo__kl__estimator=estimator)
    assert_close(table.expected_update(), -0.7 / MAX_TOKENS * gradient(divergence, POLICY))


@pytest.mark.parametrize("place", ["loss", "reward"])
@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_the_kl_term_still_pulls_on_tokens_that_the_base_would_never_choose(estimator, place):
    base = POLICY - torch.tensor([[0, 0, 0], [0, 25, 40], [0, 0, 0]])
    kl = {"algo__kl__coef": 0.1, "algo__kl__estimator": estimator, "algo__kl__place": place}
    update, _ = Table(POLICY, base, **kl).learn([[(1, 1), (1, 2)]], lambda ids: 0.5)
    assert update[1, 2] < -1e-3


@pytest.mark.parametrize("place", ["loss", "reward"])
@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_the_kl_term_leaves_the_base_alone(estimator, place):
    kl = {"algo__kl__coef": 0.1, "algo__kl__estimator": estimator, "algo__kl__place": place}
    assert not Table(BASE, BASE, **kl).learn([COMPLETIONS], lambda ids: 0.5)[0].any()


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_the_logged_kl_is_the_same_in_either_place(estimator):
    kl = {"algo__kl__coef": 0.1, "algo__kl__estimator": estimator}
    tables = [Table(POLICY, BASE, **kl, algo__kl__place=place) for place in ("loss", "reward")]
    in_loss, in_reward = (table.learn([COMPLETIONS], REWARDS.get)[1]["kl"] for table in tables)
    assert in_reward == pytest.approx(in_loss, rel=1e-5)


@pytest.mark.parametrize("settings", OBJECTIVES, ids=name_of)
def test_with_flat_rewards_the_bonus_raises_the_true_entropy(settings):
    peaked = torch.tensor([[0, 2, 0.5], [1.5, 0, -1], [0, 0.3, 2]], dtype=torch.float64)
    table = Table(peaked, algo__entropy__coef=0.1, **settings)

    def entropy(logits):
        return Categorical(chances((logits / table.config.rollout.temperature).log_softmax(-1))).entropy()

    assert cosine(table.expected_update(), gradient(entropy, peaked)) > 0.5


@pytest.mark.parametrize("settings", OBJECTIVES, ids=name_of)
def test_each_objective_raises_the_true_reward_and_is_still_where_rewards_are_flat(settings):
    table = Table(POLICY, **settings)
    uphill = gradient(lambda logits: true_reward(logits / table.config.rollout.temperature), POLICY)
    assert cosine(table.expected_update(REWARDS.get), uphill) > 0.5
    assert not table.learn([COMPLETIONS], lambda ids: 0.5)[0].any()


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_dr_grpo_follows_the_gradient_of_the_true_reward(temperature):
    update = Table(POLICY, algo__loss="dr_grpo", rollout__temperature=temperature).expected_update(REWARDS.get)
    assert_close(update, UNBIASED * gradient(lambda logits: true_reward(logits / temperature), POLICY))


@pytest.mark.parametrize(("scale", "factor"), [(True, 1), (False, 100)])
def test_scaled_advantages_do_not_depend_on_the_unit_of_the_reward(scale, factor):
    table = Table(POLICY, algo__scale_advantages=scale)
    small, large = (table.expected_update(lambda ids, unit=unit: unit * (REWARDS[ids] + 7)) for unit in (10, 1000))
    torch.testing.assert_close(large, factor * small, atol=0, rtol=1e-3)


@pytest.mark.parametrize(
    ("normalize", "short", "long"), [("tokens", 1 / 3, 1 / 3), ("sequences", 1 / 2, 1 / 4), ("constant", 1 / 4, 1 / 4)]
)
def test_normalizing_decides_how_much_a_long_completion_counts(normalize, short, long):
    def logprob(ids):
        return gradient(lambda logits: token_logprobs(logits.log_softmax(-1), ids).sum(), POLICY)

    table = Table(POLICY, algo__normalize=normalize, algo__scale_advantages=False)
    update, _ = table.learn([[(0,), (1, 2)]], lambda ids: 2.0 * len(ids))
    assert_close(update, long * logprob((1, 2)) - short * logprob((0,)))


def test_the_overlong_penalty_lowers_the_true_length():
    table = Table(POLICY, algo__loss="dr_grpo", algo__overlong_tokens=1, algo__overlong_penalty=3.0)
    assert_close(table.expected_update(), -3 * UNBIASED * gradient(lambda logits: true_reward(logits, len), POLICY))


def ratios_after_many_updates(winner, loser, **settings):
    """Trains on one pair again and again. Returns how the chance of each one's tokens has changed."""
    table = Table(torch.zeros_like(POLICY), **settings)
    logits = torch.zeros_like(POLICY)
    for _ in range(100):
        logits = logits + 0.04 * table.learn([[winner, loser]], lambda ids: float(ids == winner), moved=logits)[0]
    return [3 * token_logprobs(logits.log_softmax(-1), ids).exp() for ids in (winner, loser)]


@pytest.mark.parametrize(("low", "high"), [(0.1, 0.3), (0.3, 0.1)])
def test_the_clip_stops_each_token_at_its_bound(low, high):
    won, lost = ratios_after_many_updates((1, 1), (2, 2), algo__clip_low=low, algo__clip_high=high)
    assert (won[1], lost[1]) == pytest.approx((1 + high, 1 - low), abs=0.01)  # the first tokens share a row


def test_a_sequence_ratio_stops_the_geometric_mean_at_the_bound():
    bounds = {"algo__clip_low": 0.1, "algo__clip_high": 0.3}
    won, _ = ratios_after_many_updates((1, 1), (2, 2), algo__ratio="sequence", **bounds)
    assert won.prod().sqrt() == pytest.approx(1.3, abs=0.01)
    assert won.max() > 1.31


def test_a_cap_lets_tokens_learn_past_the_bounds_but_no_faster():
    bounds = {"algo__surrogate": "cap", "algo__clip_low": 0.1, "algo__clip_high": 0.1}
    won, lost = ratios_after_many_updates((1, 1), (2, 2), **bounds)
    free, _ = ratios_after_many_updates((1, 1), (2, 2), **bounds | {"algo__clip_high": 9.0})
    assert 1.3 < won[1] < free[1]
    assert lost[1] < 0.7


def test_within_its_bounds_the_ratio_corrects_for_the_steps_earlier_updates():
    moved = POLICY + random_table(2, 0.3) * torch.tensor([[0], [1], [1]])  # each completion has one changed token
    table = Table(POLICY, algo__loss="dr_grpo", algo__clip_low=1.0, algo__clip_high=99.0)
    update = table.expected_update(REWARDS.get, moved=moved)
    assert_close(update[1:], UNBIASED * gradient(true_reward, moved)[1:])


@pytest.mark.parametrize("mode", ["truncate", "mask"])
def test_sequence_weights_give_the_policys_own_gradient_from_another_samplers_completions(mode):
    sampler = POLICY + random_table(2, 0.5)
    want = UNBIASED * gradient(true_reward, POLICY)
    importance = {"algo__importance__mode": mode, "algo__importance__level": "sequence", "algo__importance__high": 99.0}
    assert_close(Table(POLICY, algo__loss="dr_grpo", **importance).expected_update(REWARDS.get, sampler), want)
    uncorrected = Table(POLICY, algo__loss="dr_grpo").expected_update(REWARDS.get, sampler)
    assert (uncorrected - want).norm() > 0.1 * want.norm()


def test_token_weights_correct_each_choice_but_not_how_often_its_context_comes():
    sampler = POLICY + random_table(2, 0.5)
    table = Table(POLICY, algo__loss="dr_grpo", rollout__max_staleness=1, algo__importance__high=99.0)
    frequency = visits(sampler.log_softmax(-1)) / visits(POLICY.log_softmax(-1))
    want = UNBIASED * frequency[:, None] * gradient(true_reward, POLICY)
    assert_close(table.expected_update(REWARDS.get, sampler)[1:], want[1:])


@pytest.mark.parametrize(("mode", "kept"), [("truncate", (1.5, 0.8)), ("mask", (0, 0))])
def test_a_weight_out_of_bounds_is_truncated_or_masked(mode, kept):
    uniform = torch.zeros_like(POLICY)
    sampler = torch.tensor([[1, 1, 1], [1, 0.5, 1.5], [0.5, 0.5, 2]], dtype=torch.float64).log()  # weights 2 and 0.5
    bounds = {"algo__importance__low": 0.8, "algo__importance__high": 1.5}
    plain, bounded = (
        Table(uniform, algo__importance__mode=each, **bounds).learn([[(1, 1), (2, 2)]], REWARDS.get, sampler)[0]
        for each in ("none", mode)
    )
    assert_close(bounded, plain * torch.tensor([1, *kept])[:, None])


@pytest.mark.parametrize("agreeing", [[(1, 0), (1, 0)], None])
def test_skipping_changes_neither_the_update_nor_the_entropy_under_top_p(agreeing):
    groups = [[(1, 2), (1, 2)], agreeing or [(0,), (1, 0)]]
    peaked = torch.tensor([[1, 2, 0], [0.5, -1, 1], [0, 0, 0]], dtype=torch.float64)
    (update, skipped), (want, whole) = (
        Table(peaked, rollout__top_p=0.8, trainer__skip_zero_advantage=skip).learn(groups, REWARDS.get)
        for skip in (True, False)
    )
    rows = [row for group in groups for ids in group for row in (0, *ids[:-1])]
    assert skipped["skipped_share"] >= 0.5
    assert math.isclose(whole["entropy"], Categorical(logits=peaked[rows]).entropy().mean())
    assert math.isclose(skipped["entropy"], whole["entropy"])
    torch.testing.assert_close(update, want)
