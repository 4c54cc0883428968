"""GLM-5.2 learns from its own SFT checkpoint, on simulated B200s."""

from tests.simulated_gpu import stages
from tests.simulated_gpu.conftest import driver, glm  # noqa: F401


def test_glm_5_2_is_distilled_without_a_reward(driver, glm, tmp_path):  # noqa: F811
    (tmp_path / "sft").mkdir()
    teacher = stages.check_sft(driver, glm, tmp_path / "sft")
    stages.check_distillation(driver, glm, teacher, tmp_path)
