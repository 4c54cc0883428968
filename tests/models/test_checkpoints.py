"""Quantizing a model, and reading checkpoints as they are published or damaged."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor

from postrain.errors import PostrainError
from postrain.models import folders
from postrain.models.quantize import quantize_model
from postrain.models.weights import BaseWeights, needed_files
from postrain.nvfp4 import modelopt
from postrain.support.files import draft_of
from postrain.support.tensor_files import Streamed
from tests.support.models import rewrite, stack_experts_as_granite
from tests.support.reference import stored_tensors

GATE, UP = (f"model.layers.1.mlp.experts.3.{leaf}_proj.weight" for leaf in ("gate", "up"))


def assert_same_bytes(first, second):
    assert first.keys() == second.keys()
    for name, value in first.items():
        assert torch.equal(value.flatten().view(torch.uint8), second[name].flatten().view(torch.uint8)), name


def test_gate_and_up_are_quantized_as_modelopt_does_the_fused_matrix(models):
    source = stored_tensors(models("glm", "bf16"))
    result = stored_tensors(models("glm", "experts"))
    packed, _, global_scale = NVFP4QTensor.quantize(torch.cat([source[GATE], source[UP]]), 16)
    assert torch.equal(torch.cat([result[GATE], result[UP]]), packed._quantized_data)
    assert result[f"{GATE}_scale_2"] == result[f"{UP}_scale_2"] == global_scale
    others = [name for name in source if ".experts." not in name]
    assert_same_bytes({name: source[name] for name in others}, {name: result[name] for name in others})


def test_granites_stacked_experts_quantize_as_separate_ones(models, tmp_path):
    quantize_model(rewrite(models("granite", "bf16"), tmp_path / "in", stack_experts_as_granite), tmp_path / "out")
    assert_same_bytes(stored_tensors(tmp_path / "out"), stored_tensors(models("granite", "experts")))


@pytest.fixture
def sharded(models, tmp_path):
    base = BaseWeights(models("glm", "experts"))
    shutil.copytree(base.folder, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors*"))
    modelopt.write_weights(tmp_path / "sharded", ((name, base.read(name)) for name in sorted(base.shapes)), 50_000)
    return tmp_path / "sharded"


def test_streamed_tensors_give_the_same_files_as_whole_ones(tmp_path):
    types = [torch.bfloat16, torch.float32] * 2
    whole = {f"{number}.weight": torch.randn(3, 8, 4).to(dtype) for number, dtype in enumerate(types)}
    streamed = whole | {name: Streamed((3, 8, 4), torch.bfloat16, whole[name].unbind) for name in list(whole)[::2]}
    files = []
    for name, weights in (("whole", whole), ("streamed", streamed)):
        (tmp_path / name).mkdir()
        modelopt.write_weights(tmp_path / name, weights.items(), shard_bytes=400)
        files.append({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()})
    assert files[0] == files[1]
    assert len(files[0]) == 3


@pytest.mark.parametrize("parts", [1, 20])
def test_a_streamed_part_that_cannot_be_written_is_an_error(tmp_path, parts):
    unwritable = torch.empty(4, device="meta")
    streamed = Streamed((parts, 4), torch.float32, lambda: [unwritable, *torch.ones(parts - 1, 4)])
    threads = torch.get_num_threads()
    with pytest.raises(TypeError, match="meta"):
        modelopt.write_weights(tmp_path, [("weight", streamed)])
    assert torch.get_num_threads() == threads


def test_the_fingerprint_ignores_sharding_and_notices_other_weights(models, sharded, tmp_path):
    whole = BaseWeights(models("glm", "experts"))
    assert len(list(sharded.glob("*.safetensors"))) > 5
    assert BaseWeights(sharded).fingerprint() == whole.fingerprint()
    other = rewrite(whole.folder, tmp_path / "other", lambda tensors: tensors.update({GATE: tensors[UP]}))
    assert BaseWeights(other).fingerprint() != whole.fingerprint()


def test_the_first_layers_open_without_the_other_shards(sharded):
    unneeded = set(sharded.glob("*.safetensors")) - set(needed_files(sharded, 2))
    assert unneeded
    for path in unneeded:
        path.unlink()
    assert BaseWeights(sharded, 2).architecture.layers == 2
    with pytest.raises(PostrainError, match=f"{min(unneeded).name} is missing"):
        BaseWeights(sharded)


def test_a_truncated_weight_file_is_named(sharded):
    path = sharded / "model-00003.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(PostrainError, match=f"{path.name} is truncated"):
        BaseWeights(sharded)


def test_an_index_cannot_name_a_file_outside_the_folder(sharded):
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {GATE: "../other.safetensors"}}))
    with pytest.raises(PostrainError, match="not a safetensors file of that folder"):
        BaseWeights(sharded)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "llama"}, "architecture llama is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"moe_intermediate_size": 64}, r"has shape \[32, 64\], but config.json implies \[64, 64\]"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused(models, tmp_path, settings, message):
    folder = rewrite(models("glm", "experts"), tmp_path / "model", change_config=lambda config: config.update(settings))
    with pytest.raises(PostrainError, match=message):
        BaseWeights(folder)


def test_a_failed_quantization_leaves_nothing_and_overwrites_nothing(models, tmp_path):
    source = rewrite(models("glm", "bf16"), tmp_path / "in", lambda tensors: tensors[UP].fill_(torch.nan))
    with pytest.raises(PostrainError, match="holds NaN"):
        quantize_model(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]
    with pytest.raises(PostrainError, match="already exists"):
        quantize_model(models("glm", "bf16"), source)


def test_a_quantized_copy_is_made_once(models):
    first = folders.quantized_copy(models("qwen", "bf16"))
    made = (first / "config.json").stat().st_mtime_ns
    assert folders.quantized_copy(models("qwen", "bf16")) == first == folders.quantized_copy(first)
    assert (first / "config.json").stat().st_mtime_ns == made


def test_runs_that_start_together_make_one_copy_and_clear_what_a_killed_one_left(models, tmp_path, monkeypatch):
    monkeypatch.setenv("POSTRAIN_CACHE", str(tmp_path))
    source = models("granite", "bf16")
    calls = []
    (first := folders.quantized_copy(source)).rename(draft_of(first, "killed"))
    monkeypatch.setattr(folders, "quantize_model", lambda *paths: calls.append(paths) or quantize_model(*paths))
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(folders.quantized_copy, [source] * 4)) == {first}
    assert len(calls) == 1
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == [first]
    assert_same_bytes(stored_tensors(first), stored_tensors(models("granite", "experts")))
