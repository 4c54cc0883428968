"""Rewards up to the largest float, through the product's summary, advantages, loss and guard."""

import math
import sys
from fractions import Fraction
from itertools import product

import pytest

from postrain.algo.advantages import group_relative
from postrain.config import Config, changed
from postrain.guard.diagnosis import examine
from postrain.samples import Completion
from postrain.tasks.data.rows import Prompt
from postrain.tasks.episode import Episode
from postrain.tasks.summary import summarize
from tests.algo.table import Table, random_table
from tests.guard.test_diagnosis import HEALTHY

MAX = sys.float_info.max
EXTREMES = (-MAX, -1e200, 0.0, 1.0, MAX)
ORDINARY = [[1.0, 1.0, 0.0, 1.0]] * 4
UNSCALED = {"algo.loss": "dr_grpo"}


def summary_of(groups):
    def episode(reward):
        return Episode(Prompt("", [0], {}, ""), Completion([0], [0.0], "stop", 0), [], reward, {"mine": reward})

    return summarize([list(map(episode, group)) for group in groups])


def watch(steps, settings):
    """Each step is its groups' rewards, and its other metrics."""
    history = []
    findings = []
    for step, (groups, metrics) in enumerate(steps, 1):
        history.append(HEALTHY | summary_of(groups) | metrics | {"step": step})
        severities, found = examine(history, changed(Config(), settings))
        assert all(map(math.isfinite, severities.values()))
        history[-1] |= severities
        findings += found
    return findings


def test_the_summary_of_extreme_rewards_is_finite_and_has_their_mean():
    for rewards in product(EXTREMES, repeat=4):
        summary = summary_of([rewards[:2], rewards[2:]])
        assert all(map(math.isfinite, summary.values())), rewards
        assert summary["reward/mean"] == summary["rewards/mine"] == pytest.approx(sum(map(Fraction, rewards)) / 4)


@pytest.mark.parametrize("scale", [True, False])
def test_advantages_of_extreme_rewards_are_finite_and_in_order(scale):
    for rewards in [*product(EXTREMES, repeat=2), *product(EXTREMES, repeat=3)]:
        advantages = group_relative(rewards, scale)
        assert all(map(math.isfinite, advantages)), rewards
        if len(set(rewards)) > 1:
            assert advantages[rewards.index(min(rewards))] < 0 < advantages[rewards.index(max(rewards))], rewards


def test_scaled_advantages_of_extreme_rewards_are_those_of_ordinary_ones():
    got = group_relative([-MAX, -MAX, -MAX, MAX])
    assert got == pytest.approx([-0.5, -0.5, -0.5, 1.5])


def test_a_penalty_that_is_not_finite_reaches_the_trainer_which_refuses_the_update():
    table = Table(random_table(0), random_table(1) * math.nan, algo__kl__coef=0.1, algo__kl__place="reward")
    assert math.isnan(table.learn([[(0,), (1, 2)]], len)[1]["loss"])


@pytest.mark.parametrize(("loss", "finite"), [("grpo", True), ("dr_grpo", False)])
def test_the_largest_reward_trains_if_advantages_are_scaled_and_else_shows_in_the_metrics(loss, finite):
    _, metrics = Table(random_table(0), algo__loss=loss).learn([[(0,), (1, 1)]], lambda ids: -MAX * ids[0])
    assert all(map(math.isfinite, metrics.values())) == finite


@pytest.mark.parametrize("huge", [1e30, -1e30, MAX, -MAX])
@pytest.mark.parametrize("kl_share", [0, 0.9])
def test_an_overflow_in_a_later_step_is_blamed_on_the_rewards_scale(huge, kl_share):
    before = (ORDINARY, {"grad_share/kl": kl_share})
    after = ([[huge, huge / 2, 0, huge]] * 4, {"not_finite": 1})
    findings = watch([before] * 7 + [after] * 8, UNSCALED)
    assert (findings[0].kind, findings[0].step) == ("non_finite_gradient", 8)
    for finding in findings:
        assert "reward's scale" in finding.cause
        assert finding.overrides == {"algo.scale_advantages": True}


@pytest.mark.parametrize("huge", [-1e30, -MAX])
def test_with_scaled_advantages_a_fall_to_another_scale_changes_no_setting(huge):
    (finding,) = watch([(ORDINARY, {"grad_share/kl": 0.9})] * 7 + [([[huge] * 4] * 4, {})] * 20, {})
    assert "reward's scale" in finding.cause
    assert not finding.overrides


@pytest.mark.parametrize("huge", [1e30, -1e30, MAX, -MAX])
def test_one_outlier_does_not_hide_a_later_collapse(huge):
    steps = [ORDINARY] * 3 + [[[huge, 1, 0, 1], *ORDINARY[1:]]] + [ORDINARY] * 10 + [[[0.0] * 4] * 4] * 5
    (finding,) = watch([(groups, {}) for groups in steps], {})
    assert (finding.kind, *finding.overrides) == ("reward_collapse", "optim.lr")


@pytest.mark.parametrize("unit", [1e9, MAX])
def test_a_collapse_of_rewards_that_were_always_large_is_judged_like_any_other(unit):
    (finding,) = watch([([[unit, unit, 0, unit]] * 4, {})] * 10 + [([[0.0] * 4] * 4, {})] * 5, {})
    assert (finding.kind, *finding.overrides) == ("reward_collapse", "optim.lr")


def test_rewards_that_swing_between_the_extremes_leave_every_severity_finite():
    steps = [[[first] * 2, [second] * 2] for first, second in product(EXTREMES, repeat=2) for _ in range(3)]
    findings = watch(
        [(groups, {"entropy": 1e-3 if i else 2, "length/truncated": i > 40}) for i, groups in enumerate(steps)], {}
    )
    assert not any("inf" in str(finding) or "nan" in str(finding) for finding in findings)
