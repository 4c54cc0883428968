"""Rollbacks and retention, on made-up metrics and empty checkpoints."""

import shlex

import pytest
import yaml

from postrain.config import Config, changed
from postrain.guard.actions import Guard, GuardStop
from postrain.store.events import kept_overrides
from postrain.store.run_folder import RunFolder
from tests.guard.test_diagnosis import HEALTHY

FALLEN = {"reward/mean": 0}
BROKEN = {"not_finite": 1}


def go_on(path, changes, action="rollback", **settings):
    """Resumes, and saves at every tenth step. Returns the rollback, if there is one."""
    config = changed(Config(), {"guard.action": action, "checkpoint.keep": 1} | settings)
    folder = RunFolder(path)
    folder.begin(config, start := max(folder.checkpoints(), default=0))
    guard = Guard(config, folder, start)
    if event := guard.resume():
        return event
    for step, change in enumerate(changes, start + 1):
        findings = guard.observe(step, metrics := HEALTHY | {"not_finite": 0} | change)
        folder.log_metrics(step, metrics)
        folder.log_samples(step, [])
        if event := guard.act(findings):
            return event
        if step % 10 == 0:
            for obsolete in guard.obsolete_checkpoints(step):
                obsolete.rmdir()
            folder.checkpoint(step).mkdir(parents=True)


@pytest.mark.parametrize(("keep", "left"), [(3, [30, 40, 50]), (0, [10, 20, 30, 40, 50])])
def test_retention_keeps_the_newest(tmp_path, keep, left):
    go_on(tmp_path, [{}] * 50, **{"checkpoint.keep": keep})
    assert list(RunFolder(tmp_path).checkpoints()) == left


def test_a_run_that_was_only_warned_can_be_rolled_back_later_and_loses_no_checkpoint(tmp_path):
    assert go_on(tmp_path, [{}] * 45 + [FALLEN] * 55, "warn") is None
    assert list(RunFolder(tmp_path).checkpoints()) == [40, 90, 100]
    assert go_on(tmp_path, [FALLEN]).rolled_back_to == 40
    assert (tmp_path / "rollbacks/1/step_000100").is_dir()


def test_a_second_rollback_goes_no_further_back_and_both_changes_are_kept(tmp_path):
    first = go_on(tmp_path, [{}] * 45 + [FALLEN] * 5)
    second = go_on(tmp_path, [BROKEN], **first.overrides)
    assert first.rolled_back_to == second.rolled_back_to == 40
    assert kept_overrides(Config(), [first, second]) == {"optim.lr": 2.5e-6}
    assert kept_overrides(changed(Config(), {"optim.lr": 3e-6}), [first, second]) == {}


def test_a_finding_without_a_cure_does_not_stop_a_rollback_for_another(tmp_path):
    settings = {"algo.importance.mode": "truncate"}
    event = go_on(tmp_path, [{}] * 15 + [{"mismatch/abs": 0.3}] * 10 + [FALLEN] * 5, **settings)
    assert (event.kind, event.rolled_back_to) == ("reward_collapse", 20)


def advice_at_the_stop(path, changes, **settings):
    """Saves the step at which the guard stops the run, and returns the settings in its last line."""
    with pytest.raises(GuardStop) as stop:
        go_on(path, changes, **settings)
    folder = RunFolder(path)
    folder.checkpoint(folder.read_metrics()[-1]["step"]).mkdir(parents=True)
    pairs = [word.split("=") for word in shlex.split(str(stop.value).splitlines()[-1]) if "=" in word]
    return {key: yaml.safe_load(value) for key, value in pairs}


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ([FALLEN] * 5, {"guard.action": "stop"}),
        ([BROKEN], {"guard.action": "stop"}),
        ([BROKEN], {"guard.action": "stop", "guard.tries": 0, "run.steps": 16}),
        ([BROKEN] * 5, {"guard.action": "warn"}),
        ([BROKEN], {"guard.action": "rollback", "guard.tries": 0}),
    ],
)
def test_the_advice_at_a_stop_undoes_the_collapse_before_another_step(tmp_path, changes, settings):
    path = tmp_path / "my run"
    settings = settings | {"run.dir": str(path)}
    settings |= advice_at_the_stop(path, [{}] * 15 + changes, **settings)
    event = go_on(path, [], **settings)
    assert (event.rolled_back_to, event.overrides) == (10, {"optim.lr": 5e-6})


def test_the_advice_at_a_stop_without_a_cure_lets_the_run_go_on(tmp_path):
    settings = {"guard.action": "stop", "algo.importance.mode": "truncate", "run.dir": str(tmp_path)}
    settings |= advice_at_the_stop(tmp_path, [{}] * 15 + [{"mismatch/abs": 0.3}] * 4, **settings)
    assert go_on(tmp_path, [{"mismatch/abs": 0.3}] * 5, **settings) is None


def test_a_run_that_was_stopped_at_its_last_step_does_not_count_as_finished(tmp_path):
    settings = {"guard.action": "stop", "run.steps": 16}
    advice_at_the_stop(tmp_path, [{}] * 15 + [BROKEN], **settings)
    with pytest.raises(GuardStop):
        go_on(tmp_path, [], **settings)


def test_an_alarm_that_a_signal_came_before_is_acted_on_by_the_resume(tmp_path):
    go_on(tmp_path, [{}] * 15)
    guard = Guard(changed(Config(), {"guard.action": "rollback"}), folder := RunFolder(tmp_path), 15)
    guard.postpone(guard.observe(16, metrics := HEALTHY | BROKEN))
    folder.log_metrics(16, metrics)
    folder.checkpoint(16).mkdir()
    assert go_on(tmp_path, []).rolled_back_to == 10
    assert go_on(tmp_path, [{}] * 10) is None
