import importlib.util
import os

import pytest
import torch

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
    settings.load_profile("seeded")


def pytest_configure(config):
    """Gives each pytest-xdist worker its own cores: engines that contend for them are several times slower."""
    if worker := getattr(config, "workerinput", None):
        cores = sorted(os.sched_getaffinity(0))
        number = int(worker["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[number :: worker["workercount"]] or cores)
        torch.set_num_threads(len(os.sched_getaffinity(0)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["POSTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from tests.support.models import Models  # imported here, so that the kernel tests need only torch and Triton

    return Models(tmp_path_factory.mktemp("models"))
