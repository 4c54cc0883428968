import pytest

from tests.simulated_gpu import steps

pytestmark = pytest.mark.simulated_gpu


def test_the_sampler_serves_releases_and_holds_what_is_planned(driver, glm, tmp_path):
    steps.check_sampler_step(driver, glm, tmp_path, "model.layers=4", "rollout.max_sequences=8")


def test_the_trainer_updates_on_a_full_pack_and_holds_what_is_planned(driver, glm, tmp_path):
    steps.check_trainer_step(driver, glm, tmp_path, "model.layers=4")
