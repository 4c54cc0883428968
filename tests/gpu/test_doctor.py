"""Both engines under Ray, on all of this machine's GPUs."""

from importlib.util import find_spec

import pytest

from tests.support.commands import passing_doctor

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (find_spec("vllm") and find_spec("ray")), reason="needs vLLM and Ray"),
]


@pytest.mark.parametrize("arguments", [(), ("cluster.offload=true",)], ids=["in_place", "offloaded"])
def test_the_doctor_passes(tmp_path, arguments):
    assert "sampler ranks on GPU " in passing_doctor(tmp_path, *arguments)
