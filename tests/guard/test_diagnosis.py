"""The guard on made-up curves. tests/end_to_end/test_stability.py has real ones."""

import numpy as np
import pytest

from postrain.algo.recipe import objective_of
from postrain.config import Config, changed
from postrain.guard.diagnosis import examine

HEALTHY = {
    "reward/mean": 0.9,
    "reward/min": 0,
    "reward/max": 1,
    "reward/error": 0.05,
    "reward/zero_variance": 0.5,
    "entropy": 0.4,
    "length/truncated": 0.05,
    "length/truncated_error": 0.02,
    "mismatch/abs": 0.02,
    "grad_share/kl": 0.01,
    "lr": 1e-5,
    "coef/weight_decay": 0,
}


def watch(changes, config=None):
    history = []
    findings = []
    for step, change in enumerate(changes, 1):
        history.append(HEALTHY | change | {"step": step})
        severities, found = examine(history, config or Config())
        history[-1] |= severities
        findings += found
    return history, findings


@pytest.mark.parametrize(
    ("before", "after", "kind", "overrides"),
    [
        ({}, {"reward/mean": 0.1}, "reward_collapse", {"optim.lr": 5e-6}),
        ({"grad_share/kl": 0.9}, {"reward/mean": 0.1}, "reward_collapse", {"algo.kl.coef": 0}),
        (
            {"grad_share/entropy": 0.05},
            {"entropy": 4, "grad_share/entropy": 0.05},
            "entropy_explosion",
            {"algo.entropy.coef": 0},
        ),
        (
            {"reward/mean": 0.2},
            {"reward/mean": 0.2, "entropy": 0.001, "reward/zero_variance": 1},
            "entropy_collapse",
            {"optim.lr": 5e-6},
        ),
        ({}, {"length/truncated": 0.8}, "runaway_length", {"algo.overlong_tokens": 128}),
        ({}, {"mismatch/abs": 0.2}, "growing_mismatch", {"algo.importance.mode": "truncate"}),
        ({}, {"not_finite": 1}, "non_finite_gradient", {"optim.lr": 5e-6}),
    ],
)
def test_each_collapse_is_raised_once_with_its_cause(before, after, kind, overrides):
    _, (finding,) = watch([before] * 10 + [after] * 10)
    assert (finding.kind, finding.overrides) == (kind, overrides)
    assert 11 <= finding.step <= 13
    assert 7 <= finding.healthy_version <= 9  # version 9 sampled step 10, the last good one


def test_entropy_may_rise_while_the_reward_does():
    assert watch([{"reward/mean": 0.5}] * 5 + [{"reward/mean": 0.7, "entropy": 3}] * 20)[1] == []


def test_a_solved_task_may_lose_its_entropy():
    assert watch([{}] * 5 + [{"reward/mean": 1, "entropy": 1e-4, "reward/zero_variance": 1}] * 20)[1] == []


@pytest.mark.parametrize("chance", [0.1, 0.5])
@pytest.mark.parametrize("seed", range(5))
def test_a_long_run_on_four_all_or_nothing_prompts_a_step_raises_no_alarm(seed, chance):
    steps = np.random.default_rng(seed).random((300, 4)) < chance
    assert watch({"reward/mean": step.mean(), "reward/error": step.std(ddof=1) / 2} for step in steps)[1] == []


def test_a_collapse_shows_through_that_noise():
    steps = np.random.default_rng(0).random((60, 4)) < np.repeat([0.5, 0], 30)[:, None]
    _, findings = watch({"reward/mean": step.mean(), "reward/error": step.std(ddof=1) / 2} for step in steps)
    assert findings[0].kind == "reward_collapse"
    assert 30 < findings[0].step <= 42


def test_a_rare_penalty_does_not_hide_a_collapse():
    _, (finding,) = watch([{"reward/min": -1}] + [{}] * 9 + [{"reward/mean": 0}] * 5)
    assert finding.kind == "reward_collapse"


def test_harmless_drift_does_not_move_the_last_healthy_version_of_another_fault():
    _, (finding,) = watch([{}] * 5 + [{"length/truncated": 0.4}] * 50 + [{"not_finite": 1}])
    assert finding.healthy_version > 50


def test_length_that_grows_as_the_reward_falls_is_not_blamed_on_the_reward():
    _, findings = watch([{}] * 10 + [{"length/truncated": 0.9, "reward/mean": 0.6}] * 5)
    assert [(finding.kind, *finding.overrides) for finding in findings] == [("runaway_length", "optim.lr")]


@pytest.mark.parametrize(("kl", "blamed"), [(0.1, "algo.kl.coef"), (6.0, "optim.lr")])
def test_the_kl_term_is_blamed_only_for_a_move_toward_the_base(kl, blamed):
    fallen = {"reward/mean": 0.1, "grad_share/kl": 1, "kl": kl}
    _, (finding,) = watch([{"grad_share/kl": 0.5, "kl": 0.5}] * 10 + [fallen] * 5)
    assert list(finding.overrides) == [blamed]


@pytest.mark.parametrize(
    ("before", "failing", "blamed"),
    [(0.9, 0.0, "optim.lr"), (0.0, 1.0, "algo.kl.coef")],
)
def test_an_overflow_is_judged_by_the_gradient_of_its_own_step(before, failing, blamed):
    _, (finding,) = watch([{"grad_share/kl": before}] * 10 + [{"not_finite": 1, "grad_share/kl": failing}])
    assert list(finding.overrides) == [blamed]


def test_a_learning_rate_that_no_halving_would_mend_is_replaced():
    _, (finding,) = watch([{}, {"not_finite": 1}], changed(Config(), {"optim.lr": 1e30}))
    assert finding.overrides == {"optim.lr": Config().optim.lr}


@pytest.mark.parametrize("settings", [{}, {"algo.loss": "dapo"}, {"algo.overlong_penalty": 0.0}])
def test_the_advised_length_penalty_outweighs_what_length_earns(settings):
    config = changed(Config(), settings)
    rewards = {"reward/max": 100}
    _, (finding,) = watch([rewards] * 10 + [rewards | {"length/truncated": 0.8}] * 5, config)
    advised = changed(config, finding.overrides)
    assert objective_of(advised).overlong_tokens
    assert advised.algo.overlong_penalty >= 100
