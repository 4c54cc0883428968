"""The estimates of a step's time, and the search for a layout, with GLM-5.2's config."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from postrain.config import as_overrides, changed
from postrain.hydra_config import load_config
from postrain.memory.carry_over_gain import sampling_seconds
from postrain.memory.hardware import described
from postrain.memory.plan import plan_of
from postrain.memory.search import TIE, fastest_layout, smallest_cluster
from postrain.memory.step_time import forward_seconds, pack_seconds, step_time
from postrain.memory.summary import Summary
from postrain.models.layout import Layout, layout_fault, rollout_fault
from postrain.orchestrator.model_info import ModelInfo
from tests.support import glm_5_2

TENSOR_PARALLEL = ("rollout.tp=8", "rollout.dp=1", "rollout.batch_tokens=8192")


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    (folder / "config.json").write_text(json.dumps(glm_5_2.CONFIG))

    def summarize(*overrides, recipe="glm_nvfp4"):
        config = load_config([f"+experiment={recipe}", f"model.path={folder}", *overrides])
        model = ModelInfo(config)
        hardware = described(config)
        model.fall_back_to_tp(hardware)
        return Summary(model.footprint(hardware), *model.plan(hardware))

    return summarize


@pytest.mark.parametrize(("requests", "tokens_per_s"), [(16, 2085), (64, 3460), (256, 5300)])
def test_decoding_is_as_fast_as_sglang_reports_for_8_b200s(summary, requests, tokens_per_s):
    planned = summary(*TENSOR_PARALLEL)
    seconds = forward_seconds(planned.model, planned.plan.hardware, requests, context=4000, decoding=True)
    assert requests / seconds == pytest.approx(tokens_per_s, rel=0.2)


def test_a_packs_time_agrees_with_the_trace_of_an_update(summary):
    """benchmarks/traced_update.py has counted these on a simulated B200, and gives the rates."""
    planned = summary()
    seconds = pack_seconds(planned.model, planned.plan.hardware, 16384)
    assert seconds["products"] == pytest.approx(470e12 / 1e15, rel=0.05)
    assert seconds["collectives"] == pytest.approx(340e9 / 700e9, rel=0.1)
    assert 1.5 < seconds["attention"] < 2.3
    assert 5.3 * 60 < step_time(planned.model, planned.plan).update_s < 6.5 * 60


@pytest.mark.parametrize("machine", ["memory.gpu=H200", "memory.gpu_gb=120", "memory.gpu=H100 memory.gpus=16"])
def test_the_search_finds_what_planning_every_layout_finds(summary, machine):
    planned = summary(*machine.split())
    model = planned.model
    hardware = planned.plan.hardware
    ranks = hardware.gpus or 8
    times = {}
    for trainer_tp, trainer_ep, tp, dp in product((1, 2, 4, 8), (4, 8, 16), (1, 2, 4, 8), (1, 2, 4, 8, 16)):
        if ranks % (tp * dp):
            continue
        trainer = {"trainer.workers": ranks, "trainer.tp": trainer_tp, "trainer.ep": trainer_ep}
        rollout = {"rollout.workers": ranks // (tp * dp), "rollout.tp": tp, "rollout.dp": dp}
        config = changed(model.config, trainer | rollout | {"rollout.batch_tokens": max(1024, 8192 // dp)})
        if layout_fault(model.architecture, Layout.of(config.trainer)) or rollout_fault(
            model.architecture, config.rollout
        ):
            continue
        other = model.with_layout(config)
        if not (plan := plan_of(other, hardware)).faults():
            times[trainer_tp, trainer_ep, tp, dp] = step_time(other, plan).step_s
    found = planned.proposal
    assert (found.lowest_estimate or found).time.step_s == min(times.values())
    assert found.time.step_s <= (1 + TIE) * min(times.values())
    assert found.time.step_s == min(seconds for key, seconds in times.items() if key[0] == found.config.trainer.tp)


@pytest.mark.parametrize("machine", ["memory.gpu_gb=180", "memory.gpu=H100 memory.gpus=24", "memory.gpus=16"])
def test_pasting_the_proposal_gives_its_plan_and_leaves_nothing_to_propose(summary, machine):
    start = (*TENSOR_PARALLEL, *machine.split())
    before = summary(*start)
    proposal = before.as_json()["proposal"]
    assert f"\n  {proposal['overrides']}\n" in before.as_text()
    after = summary(*start, *proposal["overrides"].split()).as_json()
    assert after["fits"]
    assert after["devices"] == proposal["devices"] <= (before.plan.hardware.gpus or 8)
    assert after["rollout"]["kv_cache_sequences"] == proposal["kv_cache_sequences"]
    assert after["estimates"]["step_s"] == proposal["estimates"]["step_s"]
    assert after["proposal"]["overrides"] == ""


def test_the_search_keeps_the_engines_apart_or_sharing_as_the_config_demands(summary):
    assert not summary("cluster.colocate=false", "memory.gpus=16").proposal.config.cluster.colocate
    assert not summary("memory.gpu=H100", "memory.gpus=16", "cluster.share_base=false").proposal.plan.colocated
    assert min(summary("memory.gpus=32", "cluster.share_base=true").proposal.plan.shared_bytes) > 0


def test_packs_shrink_and_are_recomputed_only_where_nothing_else_fits(summary):
    assert summary("trainer.micro_batch_tokens=32768").proposal.config.trainer.micro_batch_tokens == 32768
    trainer = summary("trainer.recompute=false").proposal.config.trainer
    assert (trainer.recompute, trainer.micro_batch_tokens) == (True, 10240)


def test_the_text_labels_its_estimates_and_says_why_a_layout_does_not_share(summary):
    text = summary("cluster.colocate=false").as_text()
    assert "Estimated, not measured" in text
    assert "Every sample has 1229 + 4916 tokens" in text
    assert "Each engine holds its own experts, because with cluster.colocate=false" in text


def test_carry_over_gains_only_where_lengths_differ(summary):
    plain, carrying = (summary(f"rollout.carry_over={value}") for value in ("false", "true"))
    gain = plain.as_json()["estimates"]["carry_over_gain"]
    assert 1 < gain == carrying.as_json()["estimates"]["carry_over_gain"]
    assert f"rollout.carry_over=true would be {gain:.2f} times as fast" in plain.as_text()
    even = np.full((4 * 32, 8), 4916)  # the lengths that the estimate of a step assumes
    seconds = sampling_seconds(plain.model, plain.plan.hardware, even)
    assert seconds == pytest.approx(4 * step_time(plain.model, plain.plan).sampling_s, rel=0.1)


def test_a_search_of_64_gpus_finds_a_layout_unless_they_are_too_small(summary):
    roomy, tiny = (summary(f"memory.gpu_gb={size}") for size in (180, 20))
    assert fastest_layout(roomy.model, roomy.plan.hardware, 64)
    assert smallest_cluster(tiny.model, tiny.plan.hardware) is None


@pytest.mark.parametrize(
    ("recipe", "gpus"), [("glm_nvfp4", 8), ("glm_nvfp4_2node", 16), ("glm_nvfp4_h200", 8), ("glm_nvfp4_h100", 16)]
)
def test_each_recipe_is_the_searchs_choice(summary, recipe, gpus):
    planned = summary(recipe=recipe)
    assert not planned.plan.faults()
    assert planned.plan.devices == gpus
    assert planned.proposal.config == planned.model.config


@pytest.mark.parametrize("recipe", ["glm_nvfp4_h200", "glm_nvfp4_h100"])
def test_nothing_fits_on_fewer_of_the_smaller_gpus(summary, recipe):
    planned = summary(recipe=recipe)
    assert fastest_layout(planned.model, planned.plan.hardware, planned.plan.devices - 1) is None


def test_one_node_of_180_gb_gpus_holds_a_whole_step_and_one_copy_of_the_experts(summary):
    printed = summary("memory.gpu_gb=180").as_json()
    assert printed["fits"]
    assert printed["devices"] == 8
    assert printed["proposal"]["overrides"] == ""
    assert printed["rollout"]["kv_cache_sequences"] >= 256
    for phase in printed["device_bytes"]:
        assert (
            50e9 < sum(printed[side]["phases"][phase].get("packed base", 0) for side in ("trainer", "rollout")) <= 52e9
        )


def test_pasted_overrides_give_the_proposal_where_tp_changes_and_dp_stays(summary):
    planned = summary()
    wanted = changed(planned.model.config, {"rollout.tp": 2, "rollout.preset_dp": None})
    changes = replace(planned.proposal, config=wanted).changes_from(planned.model.config)
    assert summary(*as_overrides(changes).split()).model.config.rollout == wanted.rollout


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("glm_nvfp4_2node", "rollout.kv_cache_gb=100"),
        ("glm_nvfp4_2node", "memory.gpu=H100 trainer.micro_batch_tokens=10240"),
        ("glm_nvfp4", "rollout.batch_tokens=32768"),
        ("glm_nvfp4", "trainer.workers=16 trainer.ep=16 memory.gpu=H200"),
        ("glm_nvfp4", "trainer.workers=16 lora.expert_layout=per_expert memory.gpu_gb=188"),
    ],
)
def test_settings_that_fit_only_beside_a_tensor_parallel_sampler_get_one(summary, recipe, overrides):
    planned = summary(*overrides.split(), recipe=recipe)
    rollout = planned.model.config.rollout
    assert (rollout.tp, rollout.dp) == (8, 1)
    assert not planned.plan.faults()
    assert summary(*overrides.split(), "rollout.preset_dp=null", recipe=recipe).plan.faults()


def test_a_proposal_for_several_nodes_joins_a_cluster(summary):
    assert "cluster.address=auto" in summary("memory.gpus=16").as_json()["proposal"]["overrides"]
    assert "cluster" not in summary("memory.gpus=16", "cluster.address=head:6379").as_json()["proposal"]["overrides"]
