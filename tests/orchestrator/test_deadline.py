"""What fits before a job's end, on a clock that stands still."""

import time

import pytest

from postrain.errors import PostrainError
from postrain.orchestrator.deadline import Deadline
from postrain.signals import StopRequested

NOW = 1_800_000_000
STEP = {"time/step": 1600, "time/train": 800}


@pytest.fixture
def ending_in(monkeypatch):
    def make(seconds):
        monkeypatch.setattr(time, "time", lambda: NOW)
        monkeypatch.setenv("POSTRAIN_DEADLINE", str(NOW + seconds))
        return Deadline()

    return make


def fits(deadline, phase):
    try:
        deadline.require_time(phase)
    except StopRequested:
        return False
    return True


@pytest.mark.parametrize(
    ("phase", "save_s", "needed"),
    [("step", 40, 2080), ("train", 40, 1080), ("eval", 40, 580), ("step", None, 3030)],
)
def test_a_phase_needs_its_time_and_a_saves_with_a_margin(ending_in, phase, save_s, needed):
    for left in (needed, needed - 1):
        deadline = ending_in(left)
        deadline.record(STEP | {"time/eval": 400})
        deadline.save_s = save_s
        assert fits(deadline, phase) == (left == needed)
    assert f"ends in {needed - 1} s" in deadline.missed
    assert f"needs {needed} s" in deadline.missed


@pytest.mark.parametrize(("quick_steps", "fitting"), [(2, False), (3, True)])
def test_a_slow_step_counts_until_three_others_have_followed(ending_in, quick_steps, fitting):
    deadline = ending_in(1000)
    for seconds in [1600] + [100] * quick_steps:
        deadline.record({"time/step": seconds})
    assert fits(deadline, "step") == fitting


@pytest.mark.parametrize(("earlier", "fitting"), [([100, 1600, 1600], True), ([100, 1600, 1600, 1600], False)])
def test_a_jobs_first_step_is_refused_only_if_none_of_the_last_three_would_fit(ending_in, earlier, fitting):
    deadline = ending_in(1000)
    deadline.recall([{"step": 0}, *({"time/step": seconds} for seconds in earlier)])
    assert fits(deadline, "step") == fitting


def test_no_step_follows_an_evaluation_that_did_not_fit(ending_in):
    deadline = ending_in(1000)
    deadline.record({"time/step": 10, "time/eval": 1000})
    assert [fits(deadline, phase) for phase in ("step", "eval", "step")] == [True, False, False]


def test_without_an_end_everything_fits_and_no_save_is_waited_for(monkeypatch):
    monkeypatch.delenv("POSTRAIN_DEADLINE", raising=False)
    deadline = Deadline()
    deadline.record({"time/step": 1e9})
    assert fits(deadline, "step")
    assert not deadline.needs_save_time


@pytest.mark.parametrize("text", ["2027-01-01T00:00:00", "nan", "-5"])
def test_an_end_that_is_not_in_seconds_is_refused(monkeypatch, text):
    monkeypatch.setenv("POSTRAIN_DEADLINE", text)
    with pytest.raises(PostrainError, match=f"POSTRAIN_DEADLINE={text} must be"):
        Deadline()
