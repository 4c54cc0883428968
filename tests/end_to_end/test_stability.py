"""Real runs of the tiny model, healthy, collapsing and disturbed, one after another on the same engines."""

import os
import signal
from pathlib import Path

import pytest
import ray
import torch
from safetensors.torch import load_file

from benchmarks.guard_campaign import SCENARIOS, configure, is_right, play
from postrain.cluster.calls import Call
from postrain.cluster.faults import ActorLost
from postrain.cluster.samplers import Replica
from postrain.cluster.waiting import Wait
from postrain.config import changed
from postrain.errors import PostrainError
from postrain.evaluation import config_of_run, evaluate
from postrain.hydra_config import saved_config
from postrain.models import folders
from postrain.orchestrator.collector import Collector
from postrain.orchestrator.job import Job
from postrain.report.page import write_report
from postrain.session import Session
from postrain.signals import Interrupted
from tests.support.commands import checkpoint_tensors, lines, untimed_metrics
from tests.support.faults import before_call
from tests.support.reference import reference_for

SEED = 100


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Trains a scenario, after the one that it starts from. A `variant` has its own folder, and more settings."""
    root = tmp_path_factory.mktemp("campaign")
    with Session() as session:

        def run(name, variant=None, **settings):
            if start := SCENARIOS[name].start:
                run(start)
            config = changed(configure(root, name, SEED), {key.replace("__", "."): v for key, v in settings.items()})
            config.cluster.colocate = False  # as on separate GPUs
            config.cluster.sync = "collective"
            config.run.dir = str(root / variant) if variant else config.run.dir
            return play(session, config, None if variant else SCENARIOS[name].until), Path(config.run.dir)

        run.session = session
        yield run


@pytest.mark.parametrize("name", SCENARIOS)
def test_no_alarm_in_a_healthy_run_and_the_right_cause_for_a_collapse(runs, name):
    events, _ = runs(name)
    assert is_right(SCENARIOS[name], events), events


def test_a_rollback_recovers_from_a_checkpoint_that_retention_spared_and_a_resume_keeps_its_change(runs):
    late = {"algo__entropy__coef": 30.0, "algo__entropy__schedule__warmup": 10**6, "optim__lr": 1e-3}
    settings = {"guard__action": "rollback", "checkpoint__every": 1, "checkpoint__keep": 1}
    assert runs("entropy bonus", "rollback", run__steps=6, **settings, **late | {"optim__lr": 1e-4})[0] == []
    late |= {"algo__entropy__schedule__warmup": 0, "optim__lr": 5e-3}
    (event,), run = runs("entropy bonus", "rollback", run__steps=16, **settings, **late)
    assert (event.action, event.overrides) == ("rollback", {"algo.entropy.coef": 0})
    assert 3 <= event.rolled_back_to < event.step - 2
    assert len(runs("entropy bonus", "rollback", run__steps=18, **settings, **late)[0]) == 1
    metrics = lines(run / "metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, 19))
    assert {line["coef/entropy"] for line in metrics[event.rolled_back_to :]} == {0}
    assert metrics[-1]["reward/mean"] > 0.7 > lines(run / "rollbacks/1/metrics.jsonl")[-1]["reward/mean"]
    assert f"Rolled back to step {event.rolled_back_to}" in write_report(run).read_text()


def test_rollbacks_end_after_the_set_number_of_tries(runs):
    events, _ = runs("learning rate", "hopeless", guard__action="rollback", guard__tries=1)
    assert [(event.action, event.overrides["optim.lr"]) for event in events] == [("rollback", 0.5), ("stop", 0.25)]


def test_an_update_that_is_not_finite_is_never_applied(runs):
    _, run = runs("overflow", "skipped", guard__action="warn", run__steps=2)
    _, untouched = runs("flat", "untouched", run__steps=1)
    torch.testing.assert_close(checkpoint_tensors(run, 2), checkpoint_tensors(untouched, 1), atol=0, rtol=0)
    assert "NaN" not in (run / "metrics.jsonl").read_text()


def test_a_run_on_used_engines_repeats_the_first(runs):
    _, first = runs("learns")
    _, again = runs("learns", "again", run__steps=3)
    assert lines(again / "samples/step_000003.jsonl") == lines(first / "samples/step_000003.jsonl")


def test_dynamic_sampling_replaces_groups_whose_rewards_agree(runs):
    _, run = runs("learns to stop", "dapo", algo__loss="dapo", algo__resample=20, run__steps=1)
    assert lines(run / "metrics.jsonl")[0]["prompts/sampled"] > 4
    samples = lines(run / "samples/step_000001.jsonl")
    assert len(samples) == 32
    assert all(sample["advantage"] for sample in samples)


def test_a_kl_penalty_in_the_reward_is_the_whole_gradient_where_rewards_agree(runs):
    start = str(runs("learns")[1] / "adapter")
    _, run = runs("flat", "penalty", lora__init_from=start, algo__kl__coef=0.01, algo__kl__place="reward", run__steps=1)
    (line,) = lines(run / "metrics.jsonl")
    assert line["grad_share/kl"] == pytest.approx(1)
    assert line["kl"] > 0.1
    group = lines(run / "samples/step_000001.jsonl")[:8]
    base = reference_for(folders.locate("tiny-glm")).logprobs([(s["prompt_ids"], s["completion_ids"]) for s in group])
    strayed = torch.tensor([sum(s["logprobs"]) - each.sum().item() for s, each in zip(group, base, strict=True)])
    want = (strayed.mean() - strayed) / strayed.std()
    assert [sample["advantage"] for sample in group] == pytest.approx(want.tolist(), abs=0.05)


def test_rewards_that_turn_huge_stop_the_run_with_advice_that_lets_it_finish(runs):
    settings = {"guard__action": "warn", "guard__tries": 1, "algo__kl__coef": 0.1}
    runs("overflow", "late", run__steps=1, reward__fn="digit_share", **settings)
    (warning, stop), run = runs("overflow", "late", run__steps=4, **settings)
    assert (warning.step, stop.step, stop.action) == (2, 3, "stop")
    assert "reward's scale" in stop.cause
    events, _ = runs("overflow", "late", run__steps=4, **settings | {"guard__action": "rollback"})
    assert [event.overrides for event in events if event.action == "rollback"] == [{"algo.scale_advantages": True}]
    assert [line["updates"] for line in lines(run / "metrics.jsonl")] == [1, 2, 3, 4]


@pytest.mark.parametrize("bound", [1, 2])
def test_async_mode_learns_within_its_staleness_bound_and_resumes(runs, bound):
    settings = {"rollout__max_staleness": bound, "reward__fn": "digit_share"}
    runs("learns", f"async{bound}", run__steps=7, **settings)
    events, run = runs("learns", f"async{bound}", run__steps=16, **settings)
    metrics = lines(run / "metrics.jsonl")
    samples = [lines(run / f"samples/step_{step:06d}.jsonl") for step in range(1, 17)]
    ages = [[done - sample["policy_version"] for sample in batch] for done, batch in enumerate(samples)]
    rounds = [0, *(list(range(1, bound + 1)) * 8)]
    assert [max(batch) for batch in ages] == [line["staleness"] for line in metrics] == rounds[:7] + rounds[:9]
    assert [line["mismatch/abs"] < 1e-3 for line in metrics] == [not line["staleness"] for line in metrics]
    assert any(line["mismatch/bounded_share"] for line in metrics)
    assert not events
    assert metrics[-1]["reward/mean"] > metrics[0]["reward/mean"] + 0.3
    in_turns = runs("learns")[1]
    for step, batch in enumerate(samples, 1):
        assert [s["prompt"] for s in batch] == [s["prompt"] for s in lines(in_turns / f"samples/step_{step:06d}.jsonl")]


TALKER = """
import threading
others_ended = threading.Semaphore(0)

class Talker:
    async def reset(self, prompt, row):
        self.slow = prompt == "slow"
        self.broken, self.turns = prompt == "broken", 0
        return prompt + "="

    def step(self, text):
        self.turns += 1
        assert not self.broken
        if self.slow and self.turns == 1:  # only if the others go on meanwhile
            assert others_ended.acquire(timeout=30)
            others_ended.release()
        if self.turns == 2:
            others_ended.release()
        return (None if self.turns == 2 else "!"), 0.5
"""


def test_conversations_go_on_independently_and_only_the_models_tokens_are_scored(runs, tmp_path):
    (tmp_path / "talker.py").write_text(TALKER)
    (tmp_path / "rows.csv").write_text("prompt\nslow\nbroken\n" + "quick\n" * 2)
    stopper = runs("learns to stop")[1] / "adapter"
    settings = {"env__cls": f"{tmp_path}/talker.py:Talker", "data__train": str(tmp_path / "rows.csv")}
    _, run = runs("learns", "talks", run__steps=1, lora__init_from=str(stopper), **settings)
    (metrics,) = lines(run / "metrics.jsonl")
    samples = lines(run / "samples/step_000001.jsonl")
    failed = [sample for sample in samples if sample["reward"] is None]
    assert {sample["prompt"] for sample in failed} == {"broken="}
    assert metrics["reward/failed"] == len(failed)
    assert metrics["mismatch/abs"] < 1e-3
    assert "slow=" in {sample["prompt"] for sample in samples if sample["rewards"]["environment"] == 1}
    reference = reference_for(folders.locate("tiny-glm"))
    adapter = load_file(stopper / "adapter_model.safetensors")
    for sample in [sample for sample in samples if 0 in sample["mask"]][:6]:
        (want,) = reference.logprobs([(sample["prompt_ids"], sample["completion_ids"])], adapter, 2.0)
        torch.testing.assert_close(
            torch.tensor(sample["logprobs"]), want[torch.tensor(sample["mask"]).bool()], atol=1e-3, rtol=0
        )


def test_evaluation_tells_a_checkpoint_from_its_base(runs, capsys):
    run = runs("solves")[1]
    config = config_of_run(run, [f"data.eval={run.parents[1]}/prompts.jsonl", "eval.size=16"])
    assert "is training data" in capsys.readouterr().out
    base, trained = (
        evaluate(runs.session, changed(config, {"lora.init_from": start}), 4, 1.0)["estimates"]
        for start in (None, config.lora.init_from)
    )
    assert base["pass@1"]["high"] < trained["pass@1"]["low"] < trained["reward"]["value"] <= trained["pass@4"]["value"]


def test_a_call_that_never_ends_is_given_up_by_name(runs):
    engines = runs.session.load(Job(saved_config(runs("learns")[1] / "config.yaml"))).engines
    never = Call(engines.samplers.actors[0], "generate", ray.util.placement_group([{"none": 1}]).ready())
    with pytest.raises(ActorLost, match=r"rollout-0-0 did not finish generate within cluster\.timeout_s=4"):
        Wait(engines.actors, timeout_s=4, silence_s=3).finish([never])  # its pulse goes on meanwhile


def kill_the_sampler_in_batch(monkeypatch, number):
    def kill_before_generating(_):
        before_call(monkeypatch, Replica, "generate", 1, lambda replica: os.kill(replica.actors[0].place.pid, 9))

    before_call(monkeypatch, Replica, "clear", number, kill_before_generating)


def test_async_mode_replaces_a_sampler_and_loses_no_prompt(runs, monkeypatch):
    in_turns = runs("learns")[1]
    kill_the_sampler_in_batch(monkeypatch, 4)
    _, run = runs("learns", "replaced", run__steps=8, rollout__max_staleness=2)
    metrics = lines(run / "metrics.jsonl")
    assert [line["updates"] for line in metrics] == list(range(1, 9))
    anew = [line for line in metrics[1:] if line["staleness"] == 0]
    assert len(anew) == 1
    assert anew[0]["mismatch/abs"] < 1e-3
    for name in (f"samples/step_00000{step}.jsonl" for step in range(1, 9)):
        assert [s["prompt"] for s in lines(run / name)] == [s["prompt"] for s in lines(in_turns / name)]


def test_a_signal_saves_the_step_and_a_resume_makes_up_its_evaluation(runs, monkeypatch):
    prompts = runs("learns")[1].parents[1] / "prompts.jsonl"
    settings = {"run__steps": 3, "eval__every": 2, "eval__size": 4, "data__eval": str(prompts)}
    _, straight = runs("learns", "straight", **settings)
    monkeypatch.setattr(runs.session, "_stop_engines", lambda: None)  # or the resume would wait for new ones
    before_call(monkeypatch, Collector, "evaluate", 2, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted) as stop:
        runs("learns", "stopped", **settings)
    run = straight.with_name("stopped")
    assert (stop.value.status, [path.name for path in run.glob("checkpoints/*")]) == (130, ["step_000002"])
    assert lines(run / "metrics.jsonl")[-1]["eval/pending"]
    runs("learns", "stopped", **settings)
    assert untimed_metrics(run) == untimed_metrics(straight)
    torch.testing.assert_close(checkpoint_tensors(run, 3), checkpoint_tensors(straight, 3), atol=0, rtol=0)


def test_a_run_whose_sampler_cannot_be_replaced_saves_before_it_ends(runs, monkeypatch):
    root = runs("learns")[1].parents[1]
    kill_the_sampler_in_batch(monkeypatch, 3)
    with pytest.raises(PostrainError, match=r"rollout-0-0 died during generate(.|\n)*cluster.restarts=0"):
        runs("learns", "given up", cluster__restarts=0)
    assert [path.name for path in root.glob("given up/checkpoints/*")] == ["step_000002"]
