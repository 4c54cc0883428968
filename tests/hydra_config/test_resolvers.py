"""Commands for the GLM recipes that name the sampler's layout get the processes that they name."""

import pytest

from postrain.config import changed
from postrain.hydra_config import checked, load_config

PRESET = "rollout.preset_dp"


@pytest.mark.parametrize("recipe", ["glm_nvfp4", "glm_nvfp4_2node"])
@pytest.mark.parametrize(
    ("overrides", "tp", "dp"),
    [
        ("", 1, 8),
        ("rollout.tp=8", 8, 1),
        ("rollout.tp=1", 1, 1),
        ("rollout.tp=${trainer.tp}", 8, 1),
        ("rollout.dp=4", 1, 4),
        ("rollout.tp=2 rollout.dp=4", 2, 4),
    ],
)
def test_dp_gives_way_to_the_users_tp(recipe, overrides, tp, dp):
    rollout = load_config([f"+experiment={recipe}", *overrides.split()]).rollout
    assert (rollout.tp, rollout.dp) == (tp, dp)


def test_it_does_so_in_an_experiment_that_builds_on_the_recipe(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("defaults: [glm_nvfp4, _self_]\nrollout: {workers: 2, tp: 4}\n")
    assert load_config(["+experiment=mine"], str(tmp_path)).rollout.ranks == 4


@pytest.mark.parametrize(("sequences", "tokens"), [(256, 1024), (2048, 2048)])
def test_a_batch_has_room_for_the_users_sequences(sequences, tokens):
    assert load_config(["+experiment=glm_nvfp4", f"rollout.max_sequences={sequences}"]).rollout.batch_tokens == tokens


def test_a_tensor_parallel_sampler_has_the_whole_batch():
    assert load_config(["+experiment=glm_nvfp4", "rollout.tp=8"]).rollout.batch_tokens == 8192


@pytest.mark.parametrize(
    ("change", "ranks"),
    [({}, 8), ({"rollout.tp": 4}, 4), ({"rollout.tp": 2, "rollout.dp": 4}, 8), ({"rollout.tp": 2, PRESET: None}, 16)],
)
def test_dp_gives_way_in_a_config_that_is_changed_later(change, ranks):
    assert checked(changed(load_config(["+experiment=glm_nvfp4"]), change)).rollout.ranks == ranks
