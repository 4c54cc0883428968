"""Two trainer ranks that use the experts of two sampler ranks, through one fault after another.

The kernel's own list of each process's mappings says who holds what.
"""

import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import ray
import torch

from postrain.cluster.builder import Builder
from postrain.errors import PostrainError
from postrain.hydra_config import load_config
from postrain.orchestrator.checks.environment import check_sampler_imports
from postrain.orchestrator.job import Job
from postrain.orchestrator.startup import launched
from tests.support.models import random_adapter, random_samples
from tests.support.ranks import on_trainers

SETTINGS = """+experiment=smoke cluster.share_base=true trainer.workers=2 trainer.ep=2 trainer.tp=2 rollout.tp=2
    rollout.expert_parallel=true rollout.max_prompt_tokens=80 checks.serving=false checks.longest_step=false"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(load_config([*SETTINGS.split(), f"run.dir={tmp_path_factory.mktemp('run')}"]))


@pytest.fixture(scope="module")
def running(job):
    with launched(job) as running:
        yield running


def inside(actors, function):
    """Runs `function(engine)` in each actor."""
    return ray.get([actor.handle.__ray_call__.remote(lambda host: function(host._engine)) for actor in actors])


def memory_files(actor):
    lines = Path(f"/proc/{actor.place.pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "/memfd:postrain-experts" in line}


@pytest.fixture(scope="module")
def require_sharing(job, running):
    """Checks that each device's ranks map the same files, and that they give the gradients of a trainer by itself."""
    arguments = random_adapter(job.model.spec), random_samples(), [{}]
    [(expected, _)] = on_trainers("gradients_under", job.config, job.model.folder, *arguments)[0]
    assert all(gradient.any() for gradient in expected.values())

    def gradients(trainer):
        from tests.support.trainer_jobs import gradients_under

        torch.set_num_threads(1)
        return gradients_under(trainer, *arguments)

    def require():
        trainers = running.engines.trainers.actors
        first, second = map(memory_files, running.engines.samplers.actors)
        assert first
        assert not first & second
        assert list(map(memory_files, trainers)) == [first, second]
        [(found, _)] = inside(trainers, gradients)[0]
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
        running.audit(job, "in_a_test")

    return require


def test_gradients_are_those_without_sharing_and_the_audit_counts_the_experts_once(job, running, require_sharing):
    require_sharing()
    experts = job.model.architecture.experts
    values = 3 * len(experts.layers) * experts.count // 2 * experts.width * job.model.architecture.hidden
    report = running.memory_report["after_load"]
    for trainer, sampler in (("trainer-0", "rollout-0-0"), ("trainer-1", "rollout-0-1")):
        shared = report[trainer]["bytes"]["shared with the sampler"]
        assert shared == pytest.approx(values * 9 / 16, rel=0.01)
        assert shared == pytest.approx(
            report[sampler]["bytes"]["packed base"] - report[trainer]["bytes"]["packed base"], rel=0.01
        )


def test_the_samplers_take_the_trainers_tensors_without_importing_megatron(running):
    engines = running.engines
    engines.weight_sync.push(0)
    check_sampler_imports(engines)
    assert inside(engines.trainers.actors, lambda _: "flashinfer.jit" in sys.modules) == [False, False]


def test_a_trainer_refuses_another_ranks_experts(running, require_sharing):
    engines = running.engines
    own, other = engines.samplers.run(lambda rank: rank.export_experts(None))

    def map_on_first_rank(handles):
        engines.wait.finish(engines.trainers.start(lambda rank: rank.map_experts(handles), slice(1)))

    with pytest.raises(PostrainError, match=r"needs experts 0 to 3, and gets 4 to 7"):
        map_on_first_rank(other)
    with pytest.raises(PostrainError, match=r"experts.gate_proj. What should be expert 0 differs.*share_base=false"):
        map_on_first_rank(replace(other, experts=own.experts))
    map_on_first_rank(own)


def test_the_audit_fails_if_a_trainer_copies_one_stack_and_a_new_trainer_shares_again(job, running, require_sharing):
    def copy_one(trainer):
        from postrain.trainer.model import frozen_weights

        frozen = next(frozen for frozen in frozen_weights(trainer.model) if frozen.mapped)
        frozen.mapped = replace(frozen.mapped, block_scales=frozen.mapped.block_scales.clone())

    last = running.engines.trainers.actors[1]
    inside([last], copy_one)
    with pytest.raises(PostrainError, match=r"trainer-1 and rollout-0-1 should hold one copy of .*experts"):
        running.audit(job, "in_a_test")
    os.kill(last.place.pid, signal.SIGKILL)
    running.replace([last.name])
    require_sharing()


def test_the_audit_fails_if_a_sampler_moves_and_the_trainer_lets_go_before_a_new_one_loads(
    job, running, require_sharing, monkeypatch
):
    def move_one(sampler):
        parameter = next(each for name, each in sampler.runner.get_model().named_parameters() if "w2_weight" in name)
        parameter.data = parameter.data.clone()

    engines = running.engines
    first = engines.samplers.actors[0]
    inside([first], move_one)
    with pytest.raises(PostrainError, match=r"trainer-0 and rollout-0-0 should hold one copy of .*down_proj"):
        running.audit(job, "in_a_test")
    held_at_load = []
    build_sampler = Builder._build_sampler

    def watched(*args, **kwargs):
        held_at_load.extend(map(memory_files, engines.trainers.actors))
        return build_sampler(*args, **kwargs)

    monkeypatch.setattr(Builder, "_build_sampler", watched)
    os.kill(first.place.pid, signal.SIGKILL)
    running.replace([first.name])
    assert held_at_load == [set()] * 4
    require_sharing()
