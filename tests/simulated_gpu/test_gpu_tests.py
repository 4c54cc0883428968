"""Runs the tests in tests/gpu and the expert-layer benchmark on a simulated H100, so that none is dead code."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.simulated_gpu.device.environment import H100, Node
from tests.support.commands import command

pytestmark = pytest.mark.simulated_gpu
ROOT = Path(__file__).parents[2]
WITHOUT_VLLM_OR_RAY = ("tests.support.without", "vllm,ray")
ALL_VALUES = {"SIMULATED_GPU_ALL_VALUES": "1"}
# What a test says that has run to its comparison, on a kernel whose values the simulation lacks.
NO_VALUES = "AssertionError: the values differ from transformers'"


@pytest.fixture
def card(driver, tmp_path):
    return Node(driver, tmp_path / "nodes/node", H100, count=1).environment()


def run_tests(launcher, arguments, environment, folder):
    """Gives the names of the tests that passed, and for each of the others the first line of its message."""
    options = ["-p", "no:cacheprovider", f"--basetemp={folder / 'inner'}", f"--junitxml={folder / 'results.xml'}"]
    result = subprocess.run(
        [sys.executable, "-m", *launcher, "pytest", "--tb=short", *options, *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    print(result.stdout)
    assert result.returncode in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    outcomes = {case.get("name"): case.find("*") for case in ElementTree.parse(folder / "results.xml").iter("testcase")}
    others = {name: fault.get("message").splitlines()[0] for name, fault in outcomes.items() if fault is not None}
    return outcomes.keys() - others.keys(), others


def test_the_tests_of_the_kernels_and_the_trainer_pass_without_vllm_or_ray(card, tmp_path):
    """Triton's interpreter would take hours for the largest weights."""
    files = [f"tests/gpu/test_{name}.py" for name in ("kernels", "trainer", "delta_net")]
    arguments = [*files, "-k", "not (1536 or 4096 or fused-296)"]
    passed, others = run_tests(WITHOUT_VLLM_OR_RAY, arguments, card | ALL_VALUES, tmp_path)
    assert others == {
        "test_the_sparse_attention_kernels_are_close_to_transformers": NO_VALUES,
        "test_deltanets_kernels_are_close_to_the_cpus": "AssertionError: the values differ from the CPU's",
    }
    assert len(passed) >= 25


def test_the_tests_of_the_sampler_pass_up_to_the_values_of_vllms_kernels(card, tmp_path):
    passed, others = run_tests((), ["tests/gpu/test_sampler.py", "-k", "offloaded"], card, tmp_path)
    assert {name.partition("[")[0] for name in others} == {"test_the_logprobs_are_close_to_transformers"}
    assert set(others.values()) == {NO_VALUES}
    assert len(passed) >= 4


def test_the_expert_layer_benchmark_runs_without_vllm_or_ray(card):
    """At 8 tokens it multiplies from the packed bytes, and at 80 it decodes. It checks its own gradients."""
    arguments = ("benchmarks.expert_layer", "--models", "64x32", "--tokens", 8, 80, "--experts", 4)
    output = command(*WITHOUT_VLLM_OR_RAY, *arguments, cwd=ROOT, **card, **ALL_VALUES)
    assert H100.name in output
    assert output.count("weights 0.282 of bfloat16") == 4
