"""Seeded damage to a model or an adapter gives a message, unless what is read is unchanged."""

import hashlib
import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from postrain.adapter.peft import AdapterFile, save_adapter
from postrain.config import changed
from postrain.errors import PostrainError
from postrain.hydra_config import load_config
from postrain.memory.hardware import Hardware
from postrain.models import folders
from postrain.nvfp4.modelopt import stored_tensors
from postrain.orchestrator.model_info import ModelInfo
from postrain.support.tensor_files import verify_tensors
from tests.support.models import make_config, random_adapter, spec_for

ODD_VALUES = st.sampled_from([None, True, -1, 0, 1.5, "", "(", "../x.safetensors", [], [[1]], {}, {"(": 1}])
DAMAGE = st.tuples(
    st.sampled_from(["flip", "zeros", "cut", "append", "remove"]),
    st.floats(0, 1, exclude_max=True) | st.integers(0, 999).map(lambda place: place / 1e4),  # often in the header
    st.integers(0, 7),
)


def damage(path, kind, share, bit):
    content = bytearray(path.read_bytes())
    place = int(share * len(content))
    if kind == "flip":
        content[place] ^= 1 << bit
    elif kind == "zeros":
        content[place : place + 64] = bytes(len(content[place : place + 64]))
    path.unlink()
    if kind != "remove":
        path.write_bytes({"cut": content[:place], "append": content + b"?"}.get(kind, content))


def replace_a_value(path, number, value):
    content = json.loads(path.read_text())
    places = [(content, key) for key in content]
    places += [(inner, key) for inner in content.values() if isinstance(inner, dict) for key in list(inner)[:5]]
    parent, key = places[number % len(places)]
    parent[key] = value
    path.write_text(json.dumps(content))


def read_model(folder):
    blueprint = ModelInfo(changed(make_config("granite"), {"model.path": str(folder)}))
    base = blueprint.fetch()
    blueprint.plan(Hardware(None, 0, 10**12, 1))
    tensors = (pair for name in base.shapes for pair in stored_tensors(name, base.read(name)))
    return {name: value.flatten().view(torch.uint8).numpy().tobytes() for name, value in tensors}


@pytest.fixture(scope="module")
def originals(models, tmp_path_factory):
    """A folder of each kind, and the function that reads it."""
    adapter = tmp_path_factory.mktemp("adapter")
    spec = spec_for(models("granite", "all"), make_config("granite"))
    save_adapter(adapter, spec, random_adapter(spec), "tiny")

    def read_adapter(folder):
        file = AdapterFile(folder, spec)
        verify_tensors(folder / "adapter_model.safetensors")
        return {name: file.read(factor, range(8)).numpy().tobytes() for name, factor in spec.factors.items()}

    kinds = {"model": (models("granite", "all"), read_model), "adapter": (adapter, read_adapter)}
    return {kind: (folder, read, read(folder)) for kind, (folder, read) in kinds.items()}


def assert_refused_or_unchanged(original, scratch, pattern, change):
    source, read, wanted = original
    folder = shutil.copytree(source, scratch.mktemp("damaged") / "copy")
    change(min(folder.glob(pattern)))
    try:
        assert read(folder) == wanted
    except PostrainError as error:
        assert str(error).strip()


@pytest.mark.parametrize("kind", ["model", "adapter"])
@pytest.mark.parametrize("pattern", ["*.safetensors", "*config.json"])
@given(DAMAGE)
def test_damaged_bytes(originals, tmp_path_factory, kind, pattern, how):
    assert_refused_or_unchanged(originals[kind], tmp_path_factory, pattern, lambda path: damage(path, *how))


@pytest.mark.parametrize(
    ("kind", "pattern"), [("model", "config.json"), ("model", "*index.json"), ("adapter", "*.json")]
)
@settings(max_examples=100)
@given(st.integers(0, 99), ODD_VALUES)
def test_a_value_of_the_wrong_kind(originals, tmp_path_factory, kind, pattern, number, value):
    assert_refused_or_unchanged(
        originals[kind], tmp_path_factory, pattern, lambda path: replace_a_value(path, number, value)
    )


def test_a_flipped_weight_is_noticed_also_after_the_file_has_passed(models, tmp_path):
    folder = shutil.copytree(models("granite", "all"), tmp_path / "model")
    folders.verify_weights(folder)
    damage(next(folder.glob("*.safetensors")), "flip", 0.9, 0)
    with pytest.raises(PostrainError, match=r"model-00001\.safetensors is damaged"):
        folders.verify_weights(folder)
    unchecked = load_config(
        ["+experiment=smoke", f"model.path={folder}", "checks.weights=false", "lora.targets=[o_proj]"]
    )
    assert ModelInfo(unchecked).fetch().quantized


def test_a_download_is_held_against_the_hubs_checksum(models, tmp_path):
    content = (models("granite", "bf16") / "model.safetensors").read_bytes()
    (tmp_path / "blobs").mkdir()
    (blob := tmp_path / "blobs" / hashlib.sha256(content).hexdigest()).write_bytes(content)
    (link := tmp_path / "model.safetensors").symlink_to(blob)
    verify_tensors(link)
    damage(blob, "flip", 0.9, 0)
    with pytest.raises(PostrainError, match="does not match its checksum"):
        verify_tensors(link)
