"""Carry-over on the real engines, which share their device, with routing replay and a non-zero adapter."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from postrain.adapter.peft import save_adapter
from postrain.config import changed
from postrain.hydra_config import load_config
from postrain.models import folders
from postrain.session import Session
from postrain.store.checkpoints import peek_manifest
from tests.support.commands import NO_CHECKS, checkpoint_tensors, command, lines, untimed_metrics
from tests.support.models import random_adapter, spec_for
from tests.support.reference import per_expert_names, reference_for

STEPS = 6
SETTINGS = f"""
rollout.carry_over=true rollout.carry_over_steps=2 rollout.prompts_per_step=2 rollout.group_size=3
rollout.max_prompt_tokens=96 rollout.max_tokens=32 algo.routing_replay=true guard.window=100
run.steps={STEPS} eval.size=2 eval.every=2 checkpoint.every=1 checkpoint.keep=0 reward.fn=task.py:score
"""
TASK = """
import os, signal

def score(completion_ids, trainer_state):
    if str(trainer_state.global_step) == os.environ.get("KILL_AFTER_STEP"):
        os.kill(int(open("driver").read()), signal.SIGKILL)
    return [sum(ids) % 7 for ids in completion_ids]

async def agent(client, row):
    open("driver", "w").write(str(os.getpid()))
    messages = [{"role": "user", "content": row["prompt"]}]
    for _ in range(2):
        answer = await client.chat.completions.create(model="policy", messages=messages, max_tokens=16)
        messages += [answer.choices[0].message, {"role": "tool", "content": "1", "tool_call_id": "a"}]

class Game:
    def reset(self, prompt, row):
        return prompt

    def step(self, text):
        return "1", 0.0
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """One token in thirteen ends a completion of this model, so the lengths vary."""
    root = tmp_path_factory.mktemp("carry_over")
    model = shutil.copytree(folders.locate("tiny-glm"), root / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, *range(200, 219)]}))
    (root / "task.py").write_text(TASK)
    for name, count in (("train", 40), ("eval", 2)):
        (root / f"{name}.jsonl").write_text("".join(json.dumps({"prompt": f"{name}{i}="}) + "\n" for i in range(count)))
    paths = (f"model.path={model}", "data.train=train.jsonl", "data.eval=eval.jsonl", "lora.init_from=start")
    overrides = ["+experiment=smoke", *paths, *SETTINGS.split(), *NO_CHECKS]
    with Session() as session, pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        config = load_config(overrides)
        spec = spec_for(model, config)
        save_adapter(root / "start", spec, random_adapter(spec), str(model))

        def train(name, **settings):
            session.train(changed(config, {"run.dir": str(root / name), **settings}))
            return root / name

        yield SimpleNamespace(root=root, model=model, overrides=overrides, spec=spec, train=train)


@pytest.fixture(scope="module")
def with_agent(job):
    """An agent's run, killed in its fourth step and resumed."""
    arguments = (*job.overrides, "env.agent=task.py:agent", "run.dir=agent", "eval.size=0")
    command("postrain.run", *arguments, cwd=job.root, fails=True, KILL_AFTER_STEP=3)
    assert peek_manifest(max(job.root.glob("agent/checkpoints/step_*"))).progress.carried_prompts
    return job.train("agent", **{"env.agent": "task.py:agent"})


@pytest.fixture(scope="module")
def single_turns(job):
    return job.train("single")


@pytest.fixture(scope="module")
def with_environment(job):
    return job.train("environment", **{"env.cls": "task.py:Game", "env.max_turns": 2})


def samples_by_step(run):
    return [lines(run / f"samples/step_{step:06d}.jsonl") for step in range(1, STEPS + 1)]


def adapters_of(job, run):
    """Returns each version of the adapter, under PEFT's names."""
    stored = (checkpoint_tensors(run, step).items() for step in range(1, STEPS))
    trained = ({name[8:]: value for name, value in each if name.startswith("adapter/")} for each in stored)
    return [load_file(job.root / "start/adapter_model.safetensors"), *(per_expert_names(job.spec, a) for a in trained)]


def check_logprobs(job, run):
    adapters = adapters_of(job, run)
    gaps = []  # of a carried sequence's tokens, to the logprobs of the other versions
    for sample in (sample for batch in samples_by_step(run) for sample in batch):
        for sequence in sample.get("sequences", [sample]):
            pair = sequence["prompt_ids"], sequence["completion_ids"]
            recorded = torch.tensor(sequence["logprobs"])
            versions = torch.tensor(sequence.get("policy_versions", [sample["policy_version"]] * len(recorded)))
            mask = torch.tensor(sequence.get("mask", [1] * len(recorded))).bool()
            labels = sequence.get("sampled_ids", torch.tensor(pair[1])[mask])
            for version in versions.unique():
                (logits,) = reference_for(job.model).logits([pair], adapters[version], job.spec.scale)
                gap = (logits[mask].log_softmax(-1)[range(len(recorded)), labels] - recorded).abs()
                assert gap[versions == version].max() < 1e-4
                gaps.append(gap[versions != version])
    assert len(torch.cat(gaps)) > 50
    assert torch.cat(gaps).median() > 0.01


@pytest.mark.parametrize("kind", ["with_agent", "single_turns", "with_environment"])
def test_each_tokens_logprob_is_that_of_transformers_under_the_adapter_of_its_version(job, kind, request):
    check_logprobs(job, request.getfixturevalue(kind))


def test_a_killed_run_trains_each_of_its_prompts_once_as_an_undisturbed_one_does(with_agent, single_turns):
    rows = [
        sorted(sample["row"] for batch in samples_by_step(run) for sample in batch)
        for run in (with_agent, single_turns)
    ]
    assert rows[0] == rows[1] == sorted([*set(rows[0])] * 3)
    assert len(rows[0]) == STEPS * 6
    assert {line["reward/failed"] for line in lines(with_agent / "metrics.jsonl")} == {0}


def test_staleness_is_the_age_of_the_oldest_token_and_importance_weights_cover_it(single_turns):
    _, *metrics = lines(single_turns / "metrics.jsonl")
    batches = enumerate(samples_by_step(single_turns))
    ages = [done - min(sample["policy_version"] for sample in batch) for done, batch in batches]
    assert [line["staleness"] for line in metrics] == ages
    assert 1 <= max(ages) <= 2
    assert [line["mismatch/abs"] < 1e-4 for line in metrics] == [not age for age in ages]
    assert any(line["mismatch/bounded_share"] for line in metrics)


def test_a_run_on_one_replica_repeats_bit_for_bit(job, single_turns):
    again = job.train("again")
    assert samples_by_step(again) == samples_by_step(single_turns)
    assert untimed_metrics(again) == untimed_metrics(single_turns)


def test_in_async_mode_the_logprobs_and_prompts_are_right_and_the_bounds_on_staleness_add_up(job, single_turns):
    run = job.train("async", **{"rollout.max_staleness": 1, "cluster.colocate": False})
    check_logprobs(job, run)
    rows = [
        sorted(sample["row"] for batch in samples_by_step(each) for sample in batch) for each in (run, single_turns)
    ]
    assert rows[0] == rows[1]
    _, *metrics = lines(run / "metrics.jsonl")
    assert 2 <= max(line["staleness"] for line in metrics) <= 3
