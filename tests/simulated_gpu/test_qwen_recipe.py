"""`qwen3_30b_nvfp4` from the command line, with two layers, on simulated H100s."""

import json
import shutil
from pathlib import Path

import pytest

from tests.simulated_gpu.device.environment import H100, Node
from tests.simulated_gpu.runs import require_learning, train
from tests.support.commands import command, lines

pytestmark = pytest.mark.simulated_gpu
RECIPE = "qwen3_30b_nvfp4"
RESUMING = ("model.layers=2", "run.steps=4", "rollout.carry_over=true")
# In the second step, this reward kills the process whose memory the trainer has open, by the simulated card's ledger.
KILL_THE_OWNER = """
import os
from pathlib import Path

def score(completion_ids):
    job = Path(__file__).parent
    metrics = job / "run/metrics.jsonl"
    if metrics.exists() and len(metrics.read_text().splitlines()) == 2 and not (job / "killed").exists():
        (job / "killed").touch()
        (entry,) = (entry for entry in job.parent.glob("node/opened-*") if entry.stat().st_size > 1e8)
        os.kill(int(entry.name.split("-")[-1]), 9)
    return [0.0] * len(completion_ids)
"""
AGENT = """
async def agent(client, row):
    await client.chat.completions.create(model="policy", messages=[{"role": "user", "content": "Go."}])
"""


@pytest.fixture(scope="module")
def first(driver, qwen, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("first")
    node = Node(driver, scratch / "node", H100, 1)
    (scratch / "job").mkdir()
    (scratch / "job/kill.py").write_text(KILL_THE_OWNER)
    settings = ("model.layers=2", "run.steps=2", "reward.fn=[math,kill.py:score]", "reward.workers=1")
    return train(scratch / "job", node.environment(), RECIPE, qwen, *settings), node


def test_the_trainer_maps_the_samplers_experts_and_then_those_of_its_successor(first):
    run, node = first
    experts = 2 * 128 * 3 * 768 * 2048 * 9 // 16
    assert "Replacing the sampler" in run.output
    assert "Restarting the trainer" not in run.output
    for moment in ("after_load", "after_first_step", "after_restart"):
        trainer = run.memory[moment]["trainer-0"]["bytes"]
        assert trainer["shared with the sampler"] == pytest.approx(experts, rel=0.001)
        assert trainer["packed base"] < experts / 10
    (large,) = (entry for entry in node.folder.glob("opened-*") if entry.stat().st_size > 1e8)  # the first is closed
    assert large.stat().st_size >= experts


def test_it_passes_its_checks_and_trains_on_one_card(first):
    run, node = first
    require_learning(run, steps=2)
    assert node.peak_bytes() <= max(run.memory["plan"]["device_bytes"].values())
    assert run.cache_bytes == run.memory["plan"]["rollout"]["kv_cache_bytes"]


def test_it_resumes_with_offload_and_carry_over_on_a_card_with_less_free_than_planned(first, driver, qwen, tmp_path):
    shutil.copytree(first[0].folder, tmp_path / "job/run")
    node = Node(driver, tmp_path / "node", H100, 1)
    node.occupy(H100.bytes - 10**10)
    run = train(tmp_path / "job", node.environment(), RECIPE, qwen, *RESUMING, "cluster.offload=true")
    assert "Resuming from" in run.output
    require_learning(run, steps=4)
    assert [line["staleness"] for line in run.steps[3:]] == [0, 1]
    samples = lines(run.folder / "samples/step_000004.jsonl")
    assert any(set(sample.get("policy_versions", ())) == {2, 3} for sample in samples)
    assert run.cache_bytes < run.memory["plan"]["rollout"]["kv_cache_bytes"] / 2


def test_an_agent_is_evaluated_with_the_adapter_and_without_it_on_a_sampler_alone(first, driver, tmp_path):
    run = shutil.copytree(first[0].folder, tmp_path / "run")
    (tmp_path / "agent.py").write_text(AGENT)
    node = Node(driver, tmp_path / "node", H100, 1)
    settings = (f"env.agent={tmp_path}/agent.py:agent", "reward.fn=exact_match", "--samples", 2, "--against", "base")
    output = command(
        "postrain", "evaluate", run, *settings, "--json", cwd=first[0].folder.parent, timeout=3000, **node.environment()
    )
    result = json.loads(output[output.index("{\n") :])
    trained, base = (lines(Path(each["sample_file"]))[0] for each in (result, result["against"]))
    assert trained["completion_ids"] == base["completion_ids"]
    assert trained["logprobs"][0] < base["logprobs"][0]  # by one for each LoRA product that is not zero
    memory = json.loads((run / "evaluate/memory.json").read_text())
    assert list(memory["after_load"]) == ["rollout-0-0"]
    assert node.peak_bytes() <= max(memory["plan"]["device_bytes"].values())
