import pytest

from tests.simulated_gpu import stages

pytestmark = pytest.mark.simulated_gpu


def test_glm_5_2_trains_on_demonstrations_without_a_sampler(driver, glm, tmp_path):
    stages.check_sft(driver, glm, tmp_path)
