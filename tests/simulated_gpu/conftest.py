import pytest

from tests.simulated_gpu import checkpoints
from tests.simulated_gpu.device.environment import build_driver


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="session")
def glm(tmp_path_factory):
    return checkpoints.write_glm(tmp_path_factory.mktemp("glm"))


@pytest.fixture(scope="session")
def glm_5_3(tmp_path_factory):
    return checkpoints.write_for_recipe(tmp_path_factory.mktemp("glm"), "glm_5_3_nvfp4", layers=5)


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return checkpoints.write_qwen(tmp_path_factory.mktemp("qwen"))
