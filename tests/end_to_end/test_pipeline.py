"""SFT on a trainer alone, and then RL from its checkpoint, distillation and a user's objective on shared engines."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from postrain.config import changed
from postrain.errors import PostrainError
from postrain.evaluation import config_of_run, evaluate
from postrain.export.command import export
from postrain.hydra_config import load_config, saved_config
from postrain.models import folders
from postrain.orchestrator.checks.memory import check_longest_step
from postrain.orchestrator.job import Job
from postrain.report.page import write_report
from postrain.session import Session
from postrain.store.events import read_events
from tests.support.commands import checkpoint_tensors, lines
from tests.support.reference import reference_for
from tests.support.stored import STORED_RUN, stored_config
from tests.support.teacher_server import teacher_server

GRPO = Path(__file__).parents[2] / "examples/grpo.py"
END = 256
SOME_GROUPS_AGREE = """
def score(completion_ids, prompts):
    return [float(sum(ids) % 3) * (int(prompt[:-1]) % 2) for ids, prompt in zip(completion_ids, prompts)]
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Every row teaches the completion 777, and one is too long."""
    root = tmp_path_factory.mktemp("pipeline")
    for name, numbers in (("train", range(10, 30)), ("near", range(30, 33)), ("far", range(100, 103))):
        rows = [{"prompt": f"{number}=", "completion": "777" if number != 10 else "7" * 50} for number in numbers]
        (root / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = [f"data.train={root}/train.jsonl", f"data.eval=[{root}/near.jsonl,{root}/far.jsonl]"]
    base = load_config(["+experiment=smoke", *data, "rollout.max_tokens=4", "checks.serving=false"])
    with Session() as session:

        def run(name, **settings):
            values = {key.replace("__", "."): value for key, value in settings.items()}
            session.train(changed(base, {"run.dir": str(root / name)} | values))
            return root / name

        settings = {"algo__loss": "sft", "reward__fn": None, "checkpoint__every": 4, "eval__every": 4}
        sft = run("sft", **settings, run__steps=8, checkpoint__best="eval/far/loss", checkpoint__best_is="min")
        run("resumed", **settings, run__steps=4)
        resumed = run("resumed", **settings, run__steps=8)
        yield SimpleNamespace(run=run, session=session, root=root, sft=sft, resumed=resumed)


def logprobs_under(run, pairs):
    adapter = load_file(run / "adapter/adapter_model.safetensors")
    return torch.cat(reference_for(folders.locate("tiny-glm")).logprobs(pairs, adapter, 2.0))


def test_sft_starts_no_sampler_and_resumes_bit_for_bit(job):
    assert [log.name for log in job.sft.glob("logs/*")] == ["trainer-0.log"]
    assert list(json.loads((job.sft / "memory.json").read_text())["after_first_step"]) == ["trainer-0"]
    torch.testing.assert_close(checkpoint_tensors(job.resumed, 8), checkpoint_tensors(job.sft, 8), atol=0, rtol=0)


def test_the_held_out_loss_falls_and_is_transformers_cross_entropy_with_eos(job):
    before, *steps = lines(job.sft / "metrics.jsonl")
    assert steps[-1]["eval/far/loss"] < before["eval/far/loss"] / 2
    assert before["eval/loss"] == pytest.approx((before["eval/near/loss"] + before["eval/far/loss"]) / 2)
    assert sum(line["prompts/too_long"] for line in steps) >= 1
    (sample, *_) = lines(job.sft / "samples/step_000001.jsonl")
    assert sample["completion_ids"] == [sample["completion_ids"][0]] * 3 + [END]
    zero = sample["completion_ids"][0] - 7
    pairs = [([zero + 1, zero, zero + digit, sample["prompt_ids"][-1]], sample["completion_ids"]) for digit in range(3)]
    assert steps[-1]["eval/far/loss"] == pytest.approx(-logprobs_under(job.sft, pairs).mean().item(), abs=1e-4)
    assert (job.sft / "best").resolve().name == "step_000008"


def test_an_sft_run_is_exported_and_reported(job, tmp_path):
    export(job.sft, tmp_path / "served", "vllm")
    assert "eval/loss" in (tmp_path / "served/README.md").read_text()
    page = write_report(job.sft).read_text()
    assert "Held-out loss" in page
    assert 'data-outcome="failed"' not in page


def test_the_guard_blames_the_learning_rate_for_a_rising_loss(job):
    run = job.run("hot", algo__loss="sft", lora__init_from=str(job.sft / "best"), optim__lr=1.0, eval__size=0)
    event, *_ = read_events(run / "guard.json")
    assert (event.kind, event.overrides) == ("rising_loss", {"optim.lr": 0.5})


def test_distillation_needs_no_reward_and_a_server_teaches_as_its_adapter_does(job):
    """It is the first to need a sampler, so its engines start with a teacher."""
    run = job.run("student", teacher__adapter=str(job.sft), reward__fn=None, run__steps=10)
    _, *steps = lines(run / "metrics.jsonl")
    assert steps[-1]["teacher/kl"] < 0.8 * steps[0]["teacher/kl"]
    assert not {"reward/mean", "eval/reward"} & steps[-1].keys()
    result = evaluate(job.session, config_of_run(run, ["reward.fn=digit_share"]), 8, 1.0)
    assert result["estimates"]["reward"]["value"] > 0.3

    with teacher_server(
        folders.locate("tiny-glm"), lambda ids: logprobs_under(job.sft, [(ids[:1], ids[1:])]).tolist()
    ) as server:
        served = job.run("served", teacher__url=server.url, reward__fn=None, run__steps=1, eval__size=0)
        served_job = Job(changed(config_of_run(served, []), {"run.dir": str(job.root / "checked")}))
        check_longest_step(served_job, job.session.load(served_job).engines)
    (line,) = lines(served / "metrics.jsonl")
    for name in ("teacher/kl", "grad_norm"):
        assert line[name] == pytest.approx(steps[0][name], rel=1e-4)


def test_with_generation_sft_trains_alike_and_scores_against_the_completions(job):
    settings = {"algo__loss": "sft", "eval__generate": True, "reward__fn": "exact_match", "eval__temperature": 0}
    run = job.run("generating", **settings, run__steps=8)
    torch.testing.assert_close(checkpoint_tensors(run, 8), checkpoint_tensors(job.sft, 8), atol=0, rtol=0)
    samples = lines(run / "eval/step_000008.jsonl")
    assert {(sample["answer"], sample["policy_version"]) for sample in samples} == {("777", 8)}
    assert {"eval/loss", "eval/reward"} <= lines(run / "metrics.jsonl")[-1].keys()
    with pytest.raises(PostrainError, match=r"Add reward\.fn"):
        evaluate(job.session, config_of_run(job.sft, []), 1, 1.0)
    result = evaluate(job.session, config_of_run(job.sft, ["reward.fn=exact_match", "eval.temperature=0"]), 1, 1.0)
    assert result["estimates"]["reward"]["value"] == lines(run / "metrics.jsonl")[-1]["eval/reward"] > 0


def test_the_kl_to_the_start_is_to_the_sft_adapter_even_once_that_is_gone(job):
    start = shutil.copytree(job.sft / "checkpoints/step_000008", job.root / "start")
    settings = {"lora__init_from": str(start), "algo__kl__coef": 0.1, "algo__kl__estimator": "k1", "eval__size": 0}
    assert lines(job.run("to base", **settings, run__steps=1) / "metrics.jsonl")[0]["kl"] > 1
    job.run("to start", **settings, algo__kl__reference="start", run__steps=1)
    shutil.rmtree(start)
    run = job.run("to start", **settings, algo__kl__reference="start", run__steps=2)
    first, second = lines(run / "metrics.jsonl")
    samples = lines(run / "samples/step_000002.jsonl")
    theirs = logprobs_under(job.sft, [(sample["prompt_ids"], sample["completion_ids"]) for sample in samples])
    ours = torch.tensor([value for sample in samples for value in sample["logprobs"]])
    assert first["kl"] == 0
    assert second["kl"] == pytest.approx((ours - theirs).mean().item(), abs=1e-4)
    assert abs(second["kl"]) > 0.01


def test_a_resume_warns_of_a_teacher_that_has_changed(job, capsys):
    for step, warns in ((8, False), (4, True)):
        teacher = f"teacher.adapter={job.sft}/checkpoints/step_00000{step}"
        Job(saved_config(job.root / "student/config.yaml", [teacher]))
        assert ("is not the adapter that has taught" in capsys.readouterr().out) == warns


def test_a_teacher_that_was_trained_on_another_base_is_refused(job):
    taught = Job(stored_config(job.root / "misled", f"teacher.adapter={STORED_RUN}"))
    with pytest.raises(PostrainError, match="step_000002 was trained on another base model"):
        taught.require_base("another fingerprint")


def test_a_file_that_restates_grpo_gives_the_built_ins_adapter_bit_for_bit(job):
    (job.root / "reward.py").write_text(SOME_GROUPS_AGREE)
    settings = {"reward__fn": f"{job.root}/reward.py:score", "algo__epochs": 2, "run__steps": 3, "eval__size": 0}
    built_in = job.run("built in", **settings)
    own = job.run("own", **settings, algo__loss=f"{GRPO}:loss", algo__advantage=f"{GRPO}:advantage")
    steps = lines(built_in / "metrics.jsonl")
    assert any(line["skipped_share"] for line in steps)
    assert any(line["clip_share"] for line in steps)
    torch.testing.assert_close(checkpoint_tensors(own, 3), checkpoint_tensors(built_in, 3), atol=0, rtol=0)
