"""Runs that meet their job's end, one after another on the same engines. The tests move the job's clock."""

import threading
from types import SimpleNamespace

import pytest
import torch

from postrain import signals
from postrain.hydra_config import load_config
from postrain.orchestrator import deadline
from postrain.orchestrator.collector import Collector
from postrain.session import Session
from postrain.store.run_folder import RunFolder
from tests.support.commands import NO_CHECKS, checkpoint_tensors, untimed_metrics

END = 1_800_000_000


@pytest.fixture(scope="module")
def session():
    with Session() as session, pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "_stop_engines", lambda: None)  # or each job would wait for new ones
        yield session


def configure(run, *overrides):
    settings = ("run.steps=3", "checkpoint.every=0", "eval.size=4", "eval.every=2", *NO_CHECKS)
    return load_config(["+experiment=smoke", f"run.dir={run}", *settings, *overrides])


@pytest.fixture(scope="module")
def undisturbed(session, tmp_path_factory):
    session.train(configure(run := tmp_path_factory.mktemp("undisturbed")))
    return run


@pytest.fixture
def job(session, monkeypatch, tmp_path):
    """Runs a new job and returns its exit status. Its time is up once `over` holds for the run's folder."""
    folder = RunFolder(tmp_path)

    def run(*overrides, over=lambda _: False):
        monkeypatch.setenv("POSTRAIN_DEADLINE", str(END))
        monkeypatch.setattr(deadline, "time", SimpleNamespace(time=lambda: END - (1 if over(folder) else 3600)))
        monkeypatch.setattr(signals, "_progress", threading.Event())
        monkeypatch.setattr(session, "_deadline", deadline.Deadline())
        try:
            session.train(configure(tmp_path, *overrides))
        except signals.Interrupted as stop:
            run.message = str(stop)
            return stop.status
        return 0

    run.folder = folder
    return run


def logged(step):
    return lambda folder: any(line["step"] == step for line in folder.read_metrics())


def assert_ends_as(job, undisturbed):
    assert job() == 0
    assert untimed_metrics(job.folder.path) == untimed_metrics(undisturbed)
    torch.testing.assert_close(
        checkpoint_tensors(job.folder.path, 3), checkpoint_tensors(undisturbed, 3), atol=0, rtol=0
    )


def test_a_job_saves_in_place_of_a_step_that_does_not_fit_and_the_next_goes_on(job, undisturbed, session):
    assert job(over=logged(1)) == 75
    assert "a step with its save" in job.message
    assert list(job.folder.checkpoints()) == list(job.folder.sample_files()) == [1]
    assert session._deadline.save_s > 0
    assert_ends_as(job, undisturbed)


def test_no_update_begins_after_sampling_that_took_too_long(job, undisturbed, monkeypatch):
    sampled = []
    collect = Collector.collect
    monkeypatch.setattr(
        Collector, "collect", lambda self, step, *args: sampled.append(step) or collect(self, step, *args)
    )
    assert job(over=lambda _: 2 in sampled) == 75
    assert "an update with its save" in job.message
    assert list(job.folder.checkpoints()) == [1]
    assert_ends_as(job, undisturbed)


def test_a_last_evaluation_that_does_not_fit_is_left_to_the_next_job(job, undisturbed):
    assert job(over=lambda folder: 3 in folder.sample_files()) == 75
    assert job.folder.awaits_evaluation(3)
    assert_ends_as(job, undisturbed)


def test_a_job_that_only_makes_up_an_evaluation_is_requeued(job):
    assert job(over=lambda folder: 2 in folder.sample_files()) == 75
    assert job(over=lambda folder: not folder.awaits_evaluation(2)) == 75
    assert list(job.folder.checkpoints()) == [2]


def test_a_rehearsal_is_not_requeued_since_it_would_start_afresh(job, monkeypatch):
    monkeypatch.setattr("postrain.orchestrator.model_info.rehearsal_layers", lambda *_: None)  # the engines then stay
    assert job("run.rehearsal=true", over=lambda folder: logged(1)(RunFolder(folder.path / "rehearsal"))) == 1


def test_a_job_in_which_no_step_fits_is_not_requeued_and_other_settings_get_their_try(job):
    assert job(over=logged(1)) == 75
    job.folder.log_evaluation(1, {"time/step": 7200})
    assert job() == 1
    assert "is not requeued" in job.message
    assert list(job.folder.sample_files()) == [1]
    assert job("rollout.top_p=0.9") == 0
