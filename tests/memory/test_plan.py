"""The GLM-5.2 recipe at its real size, without its weights."""

import json
import math
from collections import Counter

import pytest

from postrain.errors import PostrainError
from postrain.hydra_config import load_config
from postrain.memory.hardware import described
from postrain.orchestrator.model_info import ModelInfo
from tests.support import glm_5_2
from tests.support.commands import command, smoke
from tests.support.ranks import in_process_of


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


def test_each_remedy_for_a_run_that_does_not_fit_makes_it_fit(config_only):
    result, verdict = plan(config_only, "memory.gpu=H200")
    assert result.faults()
    remedies = verdict.partition("would fit:\n")[2].splitlines()
    assert remedies
    for remedy in remedies:
        assert not plan(config_only, "memory.gpu=H200", *remedy.split())[0].faults()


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
    planned, _ = plan(config_only)
    before, after = (planned.cache_limits(before_trainer) for before_trainer in (True, False))
    assert before.spare_bytes - after.spare_bytes > 58e9
    assert before.least_bytes < planned.kv_cache_bytes / 10
    assert plan(config_only, "rollout.kv_cache_gb=20")[0].cache_limits(True).least_bytes == 20e9
