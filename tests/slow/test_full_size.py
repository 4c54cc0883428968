"""GLM-5.2 with all 78 layers, on a simulated B200."""

from tests.simulated_gpu import steps
from tests.simulated_gpu.conftest import driver, glm  # noqa: F401


def test_a_step_of_the_sampler(driver, glm, tmp_path):  # noqa: F811
    steps.check_sampler_step(driver, glm, tmp_path)


def test_a_step_of_the_trainer(driver, glm, tmp_path):  # noqa: F811
    steps.check_trainer_step(driver, glm, tmp_path)
