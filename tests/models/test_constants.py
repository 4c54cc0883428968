"""A checkpoint's manifest knows its base by these names, and a resume skips any name that it no longer finds."""

import json

import pytest

from postrain.models import read_architecture
from postrain.models.architecture import constants
from tests.support.full_size import QWEN3_6, write_config
from tests.support.models import CONFIGS

_GROUPED = {"heads": 4, "kv_heads": 2, "rotary_share": 1.0}
_LATENT = {"heads": 4, "q_rank": 48, "kv_rank": 32, "nope_dim": 16, "rope_dim": 16, "latent_norm_eps": 1e-6}
_YARN = {"factor": 16, "original_positions": 32, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 0.7}
ATTENTION = {
    "qwen": _GROUPED | {"head_dim": 32},
    "granite": _GROUPED | {"head_dim": 16, "softmax_scale": 0.125},
    "glm4": _GROUPED | {"head_dim": 32, "rotary_share": 0.5},
    "deepseek": _LATENT | {"v_dim": 16} | {f"yarn.{name}": value for name, value in _YARN.items()},
    "glm": _LATENT | {"v_dim": 32, "index_heads": 32, "index_dim": 32, "index_topk": 16},
}


@pytest.mark.parametrize("family", ATTENTION)
def test_each_kind_of_attention_keeps_the_names_that_checkpoints_store(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[family]))
    found = constants(read_architecture(tmp_path))
    stored = {name: value for name, value in found.items() if name.startswith("attention.")}
    assert stored == {f"attention.{name}": value for name, value in ATTENTION[family].items()}


def test_deltanet_keeps_the_names_that_checkpoints_store(tmp_path):
    found = constants(read_architecture(write_config(tmp_path, QWEN3_6)))
    stored = {name.partition(".")[2]: value for name, value in found.items() if name.startswith("attention.")}
    full = {"heads": 16, "kv_heads": 2, "head_dim": 256, "rotary_share": 0.25}
    assert stored == full | {"key_heads": 16, "value_heads": 32, "key_dim": 128, "value_dim": 128, "conv_width": 4}
