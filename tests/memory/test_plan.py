"""The GLM-5.2 recipe at its real size, without its weights."""

import json
import math
from collections import Counter

import pytest

from postrain.errors import PostrainError
from postrain.hydra_config import load_config
from postrain.memory.hardware import described
from postrain.memory.plan import PHASES
from postrain.orchestrator.model_info import ModelInfo
from tests.simulated_gpu.device.environment import B200, H100
from tests.support import glm_5_2
from tests.support.commands import command, smoke
from tests.support.ranks import in_process_of

TENSOR_PARALLEL = ("rollout.tp=8", "rollout.dp=1", "rollout.batch_tokens=8192")
DATA_PARALLEL = ("rollout.tp=1", "rollout.dp=8", "rollout.batch_tokens=1024")
PACKED_EXPERTS = 75 * 256 * 3 * 6144 * 2048 * 9 // 16  # four bits a value, and a byte for every 16
CACHED_TOKEN = 78 * (512 + 64) * 2 + 21 * (128 + 4)  # the latents, and the keys of 21 indexers in FP8


@pytest.fixture(scope="module")
def config_only(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    (folder / "config.json").write_text(json.dumps(glm_5_2.CONFIG))
    return folder


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    yield folder, glm_5_2.write_headers(folder)
    for path in folder.iterdir():
        path.unlink()


def recipe(folder, *overrides):
    return load_config(["+experiment=glm_nvfp4", f"model.path={folder}", *overrides])


def plan(folder, *overrides):
    config = recipe(folder, *overrides)
    return ModelInfo(config).plan(described(config))


def test_every_rank_builds_with_the_planned_bytes_and_every_tensor_has_a_place(config_only, headers):
    folder, tensors = headers
    weights = {name: entry for name, entry in tensors.items() if "_scale" not in name}
    assert sum(math.prod(shape) * (1 + (dtype == "U8")) for dtype, shape in weights.values()) == 753_329_940_480
    skipped, ranks = in_process_of("trainer", "build_on_the_meta_device", recipe(folder), folder)
    planned = plan(config_only)[0].as_json()["trainer"]
    assert len(ranks) == 8
    for base, adapter, _ in ranks:
        assert base == pytest.approx(planned["base_bytes"], rel=0.01)
        assert base <= 59e9
        assert adapter == planned["phases"]["load"]["adapter"]
    readers = Counter(name for *_, names in ranks for name in names)
    assert readers.keys() | set(skipped) == weights.keys()
    assert all(name.startswith("model.layers.78.") for name in skipped)
    assert all(count == (1 if ".experts." in name else 8) for name, count in readers.items())


def test_vllm_accepts_the_gpu_arguments_as_weight_only(headers):
    assert in_process_of("sampler", "gpu_engine_config", recipe(headers[0], "model.layers=5"), headers[0]) == {
        "method": "W4A16_NVFP4",
        "cache": ("bfloat16", None),
        "ranks": (8, True),
        "all_to_all": "allgather_reducescatter",  # the one that works with LoRA
        "shared_outer": True,
        "routes": True,
        "sleeps": True,
    }


def test_the_command_prints_json_from_the_config_alone(config_only, tmp_path):
    arguments = ("plan", "+experiment=glm_nvfp4", f"model.path={config_only}", "--json")
    printed = json.loads(command("postrain", *arguments, cwd=tmp_path))
    assert printed["fits"]
    assert printed["trainer"]["base_bytes"] == pytest.approx(58.4e9, rel=0.01)
    assert printed["rollout"]["base_bytes"] < printed["rollout"]["peak_bytes"] < 180e9


@pytest.mark.parametrize(
    "machine",
    [
        "memory.gpu_gb=141 cluster.share_base=false",
        "memory.gpu=H100",
        "memory.gpu=H100 memory.gpus=8",
        "memory.gpu_gb=90 cluster.share_base=true",
        "memory.gpus=4",
    ],
)
def test_each_remedy_for_a_run_that_does_not_fit_makes_it_fit(config_only, machine):
    result, verdict = plan(config_only, *machine.split())
    assert result.faults()
    remedies = verdict.partition("would fit:\n")[2].splitlines()
    assert remedies
    for remedy in remedies:
        assert not plan(config_only, *machine.split(), *remedy.split())[0].faults()


def test_a_run_that_cannot_fit_stops_before_loading(tmp_path):
    output = smoke(tmp_path / "run", "rollout.kv_cache_gb=100000", fails=True)
    assert "does not fit" in output
    assert "rollout.kv_cache_gb=null" in output
    assert "Loading" not in output


@pytest.mark.parametrize(
    ("dtype", "cause"), [("float32", "model.dtype=float32 on a GPU"), ("bfloat16", "index_topk is 16")]
)
def test_what_a_gpu_has_no_kernels_for_is_refused_in_plain_words(dtype, cause):
    config = load_config(["+experiment=smoke", "cluster.device=cuda", "memory.gpu=H100", f"model.dtype={dtype}"])
    with pytest.raises(PostrainError, match=f"{cause}.*cluster.device=cpu"):
        ModelInfo(config).plan(described(config))


def test_the_cache_leaves_room_for_a_trainer_that_has_yet_to_load_and_keeps_a_size_that_is_set(config_only):
    planned, _ = plan(config_only, *TENSOR_PARALLEL, "cluster.share_base=false")
    before, after = (planned.cache_limits(before_trainer) for before_trainer in (True, False))
    assert before.spare_bytes - after.spare_bytes > 58e9
    assert before.least_bytes < planned.kv_cache_bytes / 10
    assert plan(config_only, "rollout.kv_cache_gb=20")[0].cache_limits(True).least_bytes == 20e9


def test_the_cache_takes_what_is_free_between_one_sequence_and_a_whole_step(config_only):
    planned, _ = plan(config_only, *DATA_PARALLEL, "memory.gpu=H200")
    limits = planned.cache_limits(before_trainer=True)
    sequence = (10240 + 256) * CACHED_TOKEN
    assert sequence < planned.kv_cache_bytes < 30 * sequence
    for room, size in ((0, 1), (5, 5), (31, 31), (100, 32)):
        assert limits.size(planned.kv_cache_bytes, limits.spare_bytes + room * sequence) == size * sequence
    fixed = plan(config_only, "rollout.kv_cache_gb=20")[0].cache_limits(before_trainer=True)
    assert fixed.size(20e9, 0) == fixed.size(20e9, 1e12) == 20e9


def test_shared_experts_are_counted_once_in_every_phase(config_only):
    shared, apart = (
        plan(config_only, "rollout.kv_cache_gb=10", f"cluster.share_base={value}")[0] for value in ("null", "false")
    )
    for phase in PHASES:
        assert shared.trainer[phase]["packed base"] + shared.rollout[phase]["packed base"] == PACKED_EXPERTS // 8
        assert apart.device(phase) - shared.device(phase) == PACKED_EXPERTS // 8


def test_sharing_that_is_demanded_of_a_layout_that_cannot_share_is_refused(config_only):
    with pytest.raises(PostrainError, match="share_base=true is impossible"):
        plan(config_only, "cluster.share_base=true", "cluster.colocate=false")


def test_a_replicas_cache_is_that_of_all_its_data_parallel_ranks(config_only):
    for layout, ranks in ((TENSOR_PARALLEL, 1), (DATA_PARALLEL, 8)):
        planned, _ = plan(config_only, *layout, "rollout.kv_cache_gb=10")
        assert planned.kv_cache_sequences == ranks * 10  # a sequence takes 0.97 GB on each rank that has it


def test_the_host_holds_a_steps_routes_once_for_each_batch_under_way(config_only):
    step = 256 * 10240 * 78 * 8
    without = plan(config_only, "algo.routing_replay=false")[0]
    assert plan(config_only)[0].host["train"] - without.host["train"] == step
    ahead = ("cluster.colocate=false", "rollout.max_staleness=2")
    assert plan(config_only, *ahead)[0].route_bytes == 3 * step
    assert plan(config_only, "rollout.carry_over=true")[0].route_bytes == 2 * step
    crowded, _ = plan(config_only, "rollout.prompts_per_step=4096", "memory.host_gb=500")
    assert ["Ray's store" in fault for fault in crowded.faults()] == [True]


def test_the_disk_has_room_for_the_samples_as_they_are_written(config_only):
    ids = list(range(50_000, 150_000, 10))
    record = {"completion": "word" * len(ids), "completion_ids": ids, "logprobs": [-math.log(each) for each in ids]}
    written = 500 * 256 * 10240 * len(json.dumps(record)) / len(ids)
    planned, _ = plan(config_only)
    assert written <= planned.sample_bytes <= 1.5 * written
    assert planned.disk_bytes > planned.sample_bytes + 3 * planned.checkpoint_bytes


def test_a_gpu_has_its_real_size_unless_another_is_given():
    def size(*overrides):
        return described(load_config(["+experiment=glm_nvfp4", *overrides])).gpu_bytes

    assert size() == B200.bytes
    assert size("memory.gpu=H100") == H100.bytes
    assert size("memory.gpu_gb=180") == size("memory.gpu=null", "memory.gpu_gb=180") == 180e9
    with pytest.raises(PostrainError, match="this plan is for a CPU"):
        size("cluster.device=cpu", "memory.gpus=8")
