"""One step of `glm_nvfp4` on the first rank of one engine, in a process of its own on a simulated B200."""

import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from postrain.adapter.spec import Shard
from postrain.cluster.start import actor_environment
from postrain.errors import PostrainError
from postrain.hydra_config import load_config
from postrain.memory import footprint
from postrain.memory.hardware import this_machine
from postrain.memory.plan import base_bytes
from postrain.orchestrator.checks.text import as_sample
from postrain.orchestrator.model_info import ModelInfo
from postrain.samples import Decoding, Request
from tests.simulated_gpu.device.environment import B200, Node
from tests.support.commands import command

END_OF_TEXT = 256
NOT_HELD = (footprint.RUNTIME, footprint.ACTIVATIONS, footprint.LOGITS, footprint.DECODE_BUFFER)


def _text(length):
    return [number % END_OF_TEXT for number in range(length)]


def _planned(phase, without):
    return sum(size for kind, size in phase.items() if kind not in without)


def _refuses_a_second_base(engine, model, phases):
    """Copies the stacks of experts, as a card has no room for all of GLM-5.2's weights twice."""
    _copy = [tensor.detach().clone() for tensor in (*model.parameters(), *model.buffers()) if tensor.ndim == 3]
    try:
        engine.audit().require_within(base_bytes(phases), "the engine")
    except PostrainError:
        return True
    return False


def _sampler_step(model, plan, place):
    from postrain.sampler.sampler import Sampler

    config = model.config
    spec = model.spec
    sampler = Sampler(config, model.folder, *place, plan.kv_cache_bytes, plan.cache_limits(before_trainer=True))
    prompt = _text(config.rollout.max_prompt_tokens)
    decoding = Decoding(1.0, 1.0, 100, (END_OF_TEXT,))  # when a stop token ends the last one, a batch is still queued
    logprobs = []
    freed = []
    for version, value in enumerate((0.0, 0.5)):
        for layers in spec.buckets():
            filler = torch.tensor(value, dtype=torch.bfloat16)
            factors = {name: filler.expand(factor.shape) for name, factor in spec.factors_of(layers).items()}
            sampler.load_adapter(version, layers, Shard(factors, 0))
        completions = sampler.generate_all(
            [Request(prompt, seed) for seed in range(config.rollout.group_size)], decoding
        )
        logprobs.append(completions[0].logprobs[0])
        if version:
            sampler.score([_text(config.rollout.max_length - 1)])
            # A request stays under way, as when a run is stopped while it samples.
            sampler.generate({0: (Request(prompt, 0), replace(decoding, stop_ids=()))}, steps=2)
        free_before, _ = torch.cuda.mem_get_info()
        sampler.release()
        freed.append(torch.cuda.mem_get_info()[0] - free_before)
        sampler.restore()
    audit = sampler.audit()
    audit.require_within(base_bytes(plan.rollout), "the sampler")
    return {
        "held": torch.cuda.memory_allocated(),
        "planned": _planned(plan.rollout["rollout"], NOT_HELD),
        "peak": torch.cuda.max_memory_allocated(),
        "planned_peak": _planned(plan.rollout["rollout"], [footprint.RUNTIME]),
        "cache": audit.bytes[footprint.KV_CACHE],
        "planned_cache": plan.kv_cache_bytes,
        "freed": min(freed),
        "adapted_products": logprobs[0] - logprobs[1],
        "projections": len({factor.projection.name for factor in spec.factors_of(spec.layers).values()}),
        "missing_routes": [len(prompt) + len(each.ids) - 1 - len(each.routes) for each in completions],
        "refuses_a_second_base": _refuses_a_second_base(sampler, sampler.runner.get_model(), plan.rollout),
    }


def _routed_sample(length, architecture):
    """With the routes of a sampler that gives all experts the same load."""
    sample = as_sample(_text(length), length // 5)
    experts = architecture.experts
    shape = length - 1, architecture.layers, experts.top_k
    routes = (np.arange(shape[0] * shape[2]).reshape(-1, 1, shape[2]) % experts.count).astype(np.uint8)
    logprobs = [-1.0] * len(sample.completion.ids)
    return replace(sample, completion=replace(sample.completion, logprobs=logprobs, routes=routes.repeat(shape[1], 1)))


def _trainer_step(model, plan, place):
    from postrain.trainer.trainer import Trainer
    from tests.simulated_gpu.device import tilelang_kernels

    config = model.config
    trainer = Trainer(config, model.folder, *place)
    lengths = config.rollout.max_length, config.trainer.micro_batch_tokens - config.rollout.max_length
    metrics = trainer.train_step([[_routed_sample(length, model.architecture) for length in lengths]], 1)
    peak = torch.cuda.max_memory_allocated()
    built = len(tilelang_kernels.built)
    trainer.score([as_sample(_text(100), 50)])
    trainer.release()
    torch._C._cuda_clearCublasWorkspaces()  # the plan has these in its allowance for the runtime
    trainer.audit().require_within(base_bytes(plan.trainer), "the trainer")
    return {
        "held": torch.cuda.memory_allocated(),
        "planned": _planned(plan.trainer["rollout"], NOT_HELD),
        "peak": peak,
        "planned_peak": _planned(plan.trainer["train"], [footprint.RUNTIME]),
        "grad_norm": metrics["grad_norm"],
        "updates": metrics["updates"],
        "kernels": tilelang_kernels.built[:built],
        "kernels_for_a_short_pack": tilelang_kernels.built[built:],
        "refuses_a_second_base": _refuses_a_second_base(trainer, trainer.model, plan.trainer),
    }


def _step(engine, driver, model, folder, overrides):
    environment = Node(driver, folder / "node", B200, 8, engine_ranks=8).environment() | actor_environment(True)
    arguments = (engine, "+experiment=glm_nvfp4", f"model.path={model}", *overrides)
    command(
        "tests.simulated_gpu.steps", *arguments, cwd=folder, timeout=7200, VLLM_LOGGING_LEVEL="ERROR", **environment
    )
    found = json.loads((folder / "step.json").read_text())
    print(engine, found)
    assert found["held"] == pytest.approx(found["planned"], rel=0.02)
    assert found["peak"] <= 1.02 * found["planned_peak"]
    assert found["refuses_a_second_base"]
    return found


def check_sampler_step(driver, model, folder, *overrides):
    found = _step("sampler", driver, model, folder, overrides)
    assert found["cache"] == pytest.approx(found["planned_cache"], rel=0.01)
    assert found["freed"] >= found["cache"]
    assert found["adapted_products"] == found["projections"]
    assert not any(found["missing_routes"])


def check_trainer_step(driver, model, folder, *overrides):
    found = _step("trainer", driver, model, folder, ("cluster.share_base=false", *overrides))  # it has no sampler
    assert found["grad_norm"] > 0
    assert found["updates"] == 1
    assert found["kernels"]
    assert not found["kernels_for_a_short_pack"]


def main(engine, *overrides):
    model = ModelInfo(load_config(overrides))
    plan, _ = model.plan(this_machine(0, 8))
    place = "cuda:0", 0, f"file://{tempfile.mkdtemp(dir=Path.cwd())}/store"
    step = {"sampler": _sampler_step, "trainer": _trainer_step}[engine]
    Path("step.json").write_text(json.dumps(step(model, plan, place)))
    os._exit(0)  # like an actor, it never shuts its engine down


if __name__ == "__main__":
    main(*sys.argv[1:])
