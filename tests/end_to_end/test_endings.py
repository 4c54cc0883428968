"""The ways in which a run ends early, one after another on the same engines, which compute in bfloat16."""

import os
import signal
from statistics import median

import pytest
import torch
from safetensors.torch import load_file

from postrain.cluster.calls import call_hosts
from postrain.cluster.faults import out_of_memory
from postrain.cluster.trainers import TrainerGroup
from postrain.cluster.weight_sync import WeightSync
from postrain.errors import PostrainError, with_notes
from postrain.hydra_config import load_config
from postrain.models import folders
from postrain.orchestrator.collector import Collector
from postrain.session import Session
from postrain.signals import Interrupted
from postrain.store.run_folder import RunFolder
from tests.support.commands import checkpoint_tensors, lines, untimed_metrics
from tests.support.faults import before_call
from tests.support.reference import reference_for

REWARD = """
from pathlib import Path

def score(completion_ids):
    if Path(__file__).with_name("down").exists():
        raise ConnectionError("the judge is down")
    return [sum(15 <= token < 25 for token in ids) / len(ids) for ids in completion_ids]
"""
ADAPTER = "adapter/adapter_model.safetensors"


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    (folder / "reward.py").write_text(REWARD)
    (folder / "rows.csv").write_text("prompt\n" + "".join(f"Count to {number}.\n" for number in range(40)))
    (folder / "test.csv").write_text("prompt\nOne.\nTwo.\n")
    return folder


@pytest.fixture(scope="module")
def train(task):
    settings = f"""+experiment=smoke model.dtype=bfloat16 run.steps=3 checkpoint.every=0 eval.every=2 eval.size=2
        reward.fn={task}/reward.py:score reward.workers=1 data.train={task}/rows.csv data.eval={task}/test.csv"""
    with Session() as session, pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "_stop_engines", lambda: None)  # or each job would wait for new ones
        yield lambda run, *overrides: session.train(load_config([*settings.split(), f"run.dir={run}", *overrides]))


@pytest.fixture(scope="module")
def undisturbed(train, tmp_path_factory):
    train(run := tmp_path_factory.mktemp("undisturbed"))
    return run


def assert_same_end(run, undisturbed):
    assert untimed_metrics(run) == untimed_metrics(undisturbed)
    torch.testing.assert_close(checkpoint_tensors(run, 3), checkpoint_tensors(undisturbed, 3), atol=0, rtol=0)


def test_in_bfloat16_the_reward_rises_and_the_sampler_serves_the_saved_adapter(train, tmp_path):
    train(tmp_path, "run.steps=17", "eval.every=0")
    adapter = load_file(tmp_path / ADAPTER)
    train(tmp_path, "run.steps=18", "eval.every=0")
    _, *steps = lines(tmp_path / "metrics.jsonl")
    assert steps[-1]["reward/mean"] > steps[0]["reward/mean"] + 0.2
    assert 0 < median(line["mismatch/abs"] for line in steps) < 0.05
    samples = lines(tmp_path / "samples/step_000018.jsonl")[::4]
    pairs = [(sample["prompt_ids"], sample["completion_ids"]) for sample in samples]
    sampled = torch.tensor([value for sample in samples for value in sample["logprobs"]])
    reference = reference_for(folders.locate("tiny-glm"))
    in_float32 = {name: value.float() for name, value in adapter.items()}
    assert (sampled - torch.cat(reference.logprobs(pairs, in_float32, 2.0))).abs().median() < 0.05
    assert (sampled - torch.cat(reference.logprobs(pairs))).abs().median() > 0.5


def fail(error):
    def action(_):
        raise error

    return action


# Each strikes in step 3, or after the update of step 2.
FAULTS = {
    "a bug in the driver": (Collector, "collect", 3, fail(ZeroDivisionError())),
    "a failed sync": (WeightSync, "push", 3, fail(PostrainError("No sync."))),
    "a failed evaluation": (Collector, "evaluate", 2, fail(PostrainError("No evaluation."))),
    "no memory for an update": (TrainerGroup, "update", 3, fail(out_of_memory("trainer-0", "train_step", ""))),
    "a warning of the time limit": (Collector, "collect", 3, lambda _: signal.raise_signal(signal.SIGUSR2)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_finished_steps_are_saved_and_the_same_command_goes_on(train, undisturbed, tmp_path, monkeypatch, fault):
    run = tmp_path / "my run"
    before_call(monkeypatch, *FAULTS[fault])
    with pytest.raises((ZeroDivisionError, PostrainError, Interrupted)) as end:
        train(run)
    assert list(RunFolder(run).checkpoints()) == [2]
    assert with_notes(end.value).endswith(f"same command with 'run.dir={run}' resumes the run.")
    train(run)
    assert_same_end(run, undisturbed)


def test_a_reward_that_fails_for_a_whole_step_loses_none_before(train, task, undisturbed, tmp_path, monkeypatch):
    before_call(monkeypatch, Collector, "collect", 3, lambda _: (task / "down").touch())
    with pytest.raises(PostrainError, match=r"the judge is down(.|\n)*Step 2 is saved"):
        train(tmp_path)
    (task / "down").unlink()
    train(tmp_path)
    assert_same_end(tmp_path, undisturbed)


def test_touching_the_data_does_not_end_the_run(train, task, undisturbed, tmp_path, monkeypatch):
    before_call(monkeypatch, Collector, "collect", 2, lambda _: (task / "rows.csv").touch())
    train(tmp_path)
    assert_same_end(tmp_path, undisturbed)


def test_a_trainer_amid_a_step_is_not_saved_as_the_step_before(train, tmp_path, monkeypatch):
    update = TrainerGroup.update

    def lose_the_answer(trainers, groups, step):
        metrics = update(trainers, groups, step)
        if step == 2:
            raise PostrainError("No answer.")
        return metrics

    monkeypatch.setattr(TrainerGroup, "update", lose_the_answer)
    with pytest.raises(PostrainError, match=r"No answer.\nStep 1 could not be saved: .* part of the next step"):
        train(tmp_path)
    assert not RunFolder(tmp_path).checkpoints()


@pytest.mark.parametrize("every", [0, 1])
def test_the_advice_after_a_ruinous_update_works(train, undisturbed, tmp_path, every):
    saving = f"checkpoint.every={every}"
    train(tmp_path, "run.steps=2", saving)
    sound = (tmp_path / ADAPTER).read_bytes()
    with pytest.raises(PostrainError, match=r"adapter of step 3(.|\n)*a lower optim.lr goes on from step 2\.$"):
        train(tmp_path, "optim.lr=1e30", "run.steps=5", "eval.every=0", saving)
    assert (tmp_path / ADAPTER).read_bytes() == sound
    assert list(tmp_path.glob("checkpoints/diverged_step_000003_*"))
    train(tmp_path, saving)
    assert_same_end(tmp_path, undisturbed)


def test_a_save_that_has_failed_is_tried_again_before_the_run_ends(train, tmp_path, monkeypatch):
    obstacle = tmp_path / "checkpoints"
    before_call(monkeypatch, Collector, "collect", 1, lambda _: obstacle.touch())
    before_call(monkeypatch, TrainerGroup, "require_idle", 1, lambda _: obstacle.unlink())
    with pytest.raises(PostrainError, match=r"Could not save(.|\n)*Step 2 is saved"):
        train(tmp_path, "checkpoint.every=1")


def test_a_sampler_that_dies_in_a_sync_costs_no_step(train, tmp_path, monkeypatch):
    """It is the last test, as the engines do not outlive it."""
    together = WeightSync._finish_collective
    syncs = []

    def kill_the_sampler(sync, calls):
        syncs.append(calls)
        if len(syncs) == 3:
            sampler = calls[-1].actor
            os.kill(sampler.place.pid, signal.SIGKILL)
            calls += call_hosts([sampler], lambda host: host.roll_call())  # it may have received the adapter already
        together(sync, calls)

    monkeypatch.setattr(WeightSync, "_finish_collective", kill_the_sampler)
    with pytest.raises(PostrainError, match=r"rollout-0-0 died(.|\n)*Step 2 is saved"):
        train(tmp_path, "cluster.restarts=0")
    assert lines(tmp_path / "metrics.jsonl")[-1]["step"] == 2
