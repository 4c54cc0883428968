"""Runs a recipe from the command line on simulated nodes, with few and short samples."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.cluster import write_parities
from tests.support.commands import command, lines

SMALL = (
    "data.train=sums.jsonl",
    "rollout.prompts_per_step=2",
    "rollout.max_sequences=8",
    "eval.size=2",
    "memory.try_anyway=true",  # the host's memory is the real one, and too little by the plan
)


@dataclass(frozen=True)
class Run:
    folder: Path
    output: str
    steps: list[dict]
    memory: dict

    @property
    def cache_bytes(self):
        return self.memory["after_first_step"]["rollout-0-0"]["bytes"]["KV cache"]


def train(folder, environment, recipe, model, *overrides, program="postrain.run"):
    """The simulated sampler writes "0" and "1" at random, so some of its answers are right."""
    folder.mkdir(exist_ok=True)
    write_parities(folder / "sums.jsonl")
    arguments = (f"+experiment={recipe}", f"model.path={model}", "run.dir=run", *SMALL, *overrides)
    output = command(program, *arguments, cwd=folder, timeout=3000, **environment)
    run = Path(re.search("The run is in (.*)", output)[1])
    return Run(run, output, lines(run / "metrics.jsonl"), json.loads((run / "memory.json").read_text()))


def require_learning(run, steps, scored=True):
    """The engines' logprobs are equal only if both applied the whole adapter, which the first update made non-zero."""
    assert [line["step"] for line in run.steps] == list(range(steps + 1))
    assert all(line["mismatch/abs"] == 0 for line in run.steps[1:])
    assert all(line["grad_norm"] > 0 for line in run.steps[1:])
    assert run.steps[-1]["updates"] == steps
    assert ("eval/reward" if scored else "eval/length") in run.steps[-1]
    adapter = load_file(run.folder / "adapter/adapter_model.safetensors")
    assert any(value.any() for name, value in adapter.items() if "lora_B" in name)
    for process in ("trainer-0", "rollout-0-0"):
        audit = run.memory["after_first_step"][process]
        assert audit["base_bytes"] == pytest.approx(audit["planned_base_bytes"], rel=0.02)
    faults = run.memory["plan"]["faults"]
    assert all("host memory" in fault for fault in faults)
