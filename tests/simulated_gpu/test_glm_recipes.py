"""The GLM recipes from the command line, with the layers of a rehearsal, on simulated nodes of 8 B200s.

The checkpoint is GLM-5.3's, whose recipe is `glm_nvfp4` with another `model.path`. test_engines.py has GLM-5.2's.
"""

import math
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from tests.simulated_gpu.device.environment import B200, Node
from tests.simulated_gpu.runs import require_learning, train
from tests.support.cluster import ray_cluster

pytestmark = pytest.mark.simulated_gpu
PROCESSES = {"trainer": "trainer-0", "rollout": "rollout-0-0"}
GRPO = Path(__file__).parents[2] / "examples/grpo.py"
UNUSED_SLOTS = 3e6  # the plan leaves out the bytes that vLLM keeps for adapters on routers and indexers


@pytest.fixture(scope="module")
def rehearsal(driver, glm_5_3, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("rehearsal")
    node = Node(driver, scratch / "node", B200, 8, engine_ranks=8)
    program = "tests.simulated_gpu.broken_sharing"
    run = train(scratch / "job", node.environment(), "glm_5_3_nvfp4", glm_5_3, "run.rehearsal=true", program=program)
    return run, node


def test_the_rehearsal_passes_its_checks_and_trains_on_one_node(rehearsal):
    run, node = rehearsal
    require_learning(run, steps=2)
    assert node.peak_bytes() <= max(run.memory["plan"]["device_bytes"].values())


def test_both_engines_together_hold_what_is_planned_with_the_experts_once(rehearsal):
    run, _ = rehearsal
    plan = run.memory["plan"]
    held = {side: run.memory["after_first_step"][name]["bytes"] for side, name in PROCESSES.items()}
    experts = 2 * 32 * 3 * 6144 * 2048 * 9 // 16  # a rank's, in the rehearsal's two layers that have any
    assert held["trainer"]["shared with the sampler"] == pytest.approx(experts, rel=0.001)
    fp8 = 3 * 3 * 6144 * 12288  # whole in a data-parallel sampler rank, and an eighth of it in a trainer rank
    assert held["trainer"]["packed base"] == pytest.approx(fp8 / 8, rel=0.002)
    assert held["rollout"]["packed base"] == pytest.approx(experts + fp8, rel=0.001)
    for side, kind in product(PROCESSES, ("unquantized base", "adapter", "optimizer", "KV cache")):
        planned = plan[side]["phases"]["rollout"].get(kind, 0)
        assert held[side].get(kind, 0) == pytest.approx(planned, rel=0.02, abs=UNUSED_SLOTS), kind
    assert plan["rollout"]["kv_cache_sequences"] == 8 * 8  # a group on each DP rank


def test_the_audit_fails_once_the_trainer_has_copied_a_mapped_tensor(rehearsal):
    refusal = "Refused: trainer-0 and rollout-0-0 should hold one copy of model.layers.3.mlp.experts.gate_proj"
    assert refusal in rehearsal[0].output


def test_it_resumes_on_two_nodes_whose_cards_leave_room_only_for_a_tensor_parallel_sampler(
    rehearsal, driver, glm_5_3, tmp_path
):
    shutil.copytree(rehearsal[0].folder, tmp_path / "job/run")
    card = replace(B200, bytes=18 * 10**9)  # five layers need 21 GB with rollout.dp=8, and 14 GB with rollout.tp=8
    nodes = [Node(driver, tmp_path / "network" / name, card, 8, engine_ranks=8) for name in ("head", "worker")]
    adapter = rehearsal[0].folder / "adapter"
    settings = (
        *("model.layers=5", "run.steps=3", f"teacher.adapter={adapter}"),
        *(f"lora.init_from={adapter}", "algo.kl.coef=0.01", "algo.kl.reference=start"),
        *(f"algo.loss={GRPO}:loss", f"algo.advantage={GRPO}:advantage", "algo.clip_low=null", "algo.clip_high=null"),
    )
    with ray_cluster([node.environment() for node in nodes]) as (address, shared):
        environment = nodes[0].environment() | shared
        run = train(tmp_path / "job", environment, "glm_nvfp4_2node", glm_5_3, f"cluster.address={address}", *settings)
    assert "Resuming from" in run.output
    assert "does not fit, so the run uses rollout.tp=8 rollout.dp=1" in run.output
    require_learning(run, steps=3)
    # Both frozen adapters equal the policy's. But their passes choose their own experts, and a simulated router's ties
    # go to none of the first rank's. So each lacks the three LoRA products of the experts in two layers.
    assert run.steps[-1]["teacher/kl"] == pytest.approx(-6)
    assert run.steps[-1]["kl"] == pytest.approx(math.exp(6) - 6 - 1)
    base = run.memory["plan"]["trainer"]["base_bytes"]
    assert all(node.peak_bytes() > base for node in nodes)
