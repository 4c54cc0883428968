"""A machine with only torch, Triton and Megatron-Core can run the tests of the kernels and the trainer.

These tests need no GPU. tests/simulated_gpu runs the same files on its device, also without vLLM and Ray.
"""

from pathlib import Path

from tests.support.commands import command

ROOT = Path(__file__).parents[2]


def without_vllm_or_ray(*arguments):
    return command("tests.support.without", "vllm,ray", *arguments, cwd=ROOT, CUDA_VISIBLE_DEVICES="-1")


def test_the_gpu_tests_are_collected_without_vllm_or_ray():
    """The plugins are the modules that those tests import once they have found a GPU."""
    plugins = ("-p", "tests.support.trainer_jobs", "-p", "postrain.nvfp4.gpu")
    output = without_vllm_or_ray("pytest", *plugins, "-p", "no:cacheprovider", "-v", "-m", "gpu", "tests/gpu")
    assert "test_kernels.py::test_decoding_is_exact SKIPPED" in output
    assert "test_trainer.py::test_float32_matches_transformers_and_adamw[glm] SKIPPED" in output


def test_the_expert_layer_benchmark_runs_without_vllm_or_ray():
    output = without_vllm_or_ray("benchmarks.expert_layer", "--models", "64x32", "--tokens", 8, "--experts", 4)
    assert output.count("weights 0.282 of bfloat16") == 2
