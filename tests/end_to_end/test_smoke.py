"""The command, on Ray, Megatron-Core and vLLM, from outside the checkout."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from postrain.models import folders
from tests.support.commands import NO_CHECKS, checkpoint_tensors, command, lines, passing_doctor, smoke, untimed_metrics
from tests.support.reference import reference_for


def test_the_reward_rises_and_the_engines_agree(traced):
    before, *steps = lines(traced.run / "metrics.jsonl")
    assert [line["step"] for line in (before, *steps)] == list(range(13))
    assert steps[-1]["eval/reward"] > before["eval/reward"] + 0.25
    assert max(line["mismatch/abs"] for line in steps) < 1e-3
    assert {"reward/mean", "entropy", "grad_norm", "mismatch/kl", "time/step"} <= steps[0].keys()


def test_the_installed_package_ran_and_printed_a_line_per_step(traced):
    assert list(traced.package.glob("postrain/cpu_kernels/__pycache__/*.nbi")), "the actors imported another copy"
    assert len(re.findall(r"^step .* left", traced.output, re.MULTILINE)) == 12
    assert len(traced.output.splitlines()) < 20


def test_it_connects_to_loopback_only(traced):
    if not traced.trace.exists():
        pytest.skip("needs strace")
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', traced.trace.read_text()))
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_it_leaves_no_temporary_folder_but_the_compilers_caches(traced):
    assert not list(traced.temporary.glob("tmp*")) + list(traced.temporary.glob("ray*"))


def test_the_audit_agrees_with_the_plan(traced):
    report = json.loads((traced.run / "memory.json").read_text())
    for audit in (*report["after_load"].values(), *report["after_first_step"].values()):
        assert audit["base_bytes"] == pytest.approx(audit["planned_base_bytes"], rel=0.02)


@pytest.fixture(scope="module")
def resumed(traced, install, tmp_path_factory):
    """The run as if it had lost its checkpoints after step 4, resumed up to step 8, and installed from a git URL."""
    run = tmp_path_factory.mktemp("resumed") / "run"
    shutil.copytree(traced.run, run, ignore=shutil.ignore_patterns("step_000008", "step_000012", "adapter"))
    assert "step_000004" in smoke(run, "run.steps=8", *NO_CHECKS, PYTHONPATH=install("git"))
    return run


def test_a_resumed_run_has_the_same_samples_moments_and_weights(traced, resumed):
    torch.testing.assert_close(checkpoint_tensors(resumed, 8), checkpoint_tensors(traced.run, 8), atol=0, rtol=0)
    for name in (f"samples/step_00000{step}.jsonl" for step in range(1, 9)):
        assert lines(resumed / name) == lines(traced.run / name)
    for ours, straight in zip(untimed_metrics(resumed), untimed_metrics(traced.run)[:9], strict=True):
        assert straight.items() <= ours.items()


def test_the_saved_adapter_is_the_policy_that_sampled_the_next_step(traced, resumed):
    samples = lines(traced.run / "samples/step_000009.jsonl")[::4]
    assert {sample["policy_version"] for sample in samples} == {8}
    reference = reference_for(folders.locate("tiny-glm"))
    adapter = load_file(resumed / "adapter/adapter_model.safetensors")
    pairs = [(sample["prompt_ids"], sample["completion_ids"]) for sample in samples]
    sampled = torch.tensor([value for sample in samples for value in sample["logprobs"]])
    torch.testing.assert_close(sampled, torch.cat(reference.logprobs(pairs, adapter, 2.0)), atol=1e-3, rtol=0)
    assert (sampled - torch.cat(reference.logprobs(pairs))).abs().mean() > 0.1


def test_a_checkpoint_of_another_base_is_refused(traced, models, tmp_path):
    start = f"lora.init_from={traced.run}/checkpoints/step_000012"
    assert "another base model" in smoke(tmp_path / "run", start, f"model.path={models('glm', 'all')}", fails=True)


def test_a_wrong_key_ends_with_one_line(tmp_path):
    assert smoke(tmp_path / "run", "lora.rnak=4", fails=True).count("\n") == 1


def test_the_doctor_catches_a_target_that_vllm_ignores(tmp_path):
    overrides = ("+experiment=smoke", "cluster.device=cpu", "lora.targets=[o_proj,wk]", "lora.refuse_unserved=false")
    output = command("postrain", "doctor", *overrides, cwd=tmp_path, fails=True)
    assert "does not serve the adapter on wk" in output
    (page,) = tmp_path.glob("runs/smoke/*/doctor/page.txt")
    assert "passed     longest step" in page.read_text()
    assert "FAILED     serving          The sampler does not serve the adapter on wk" in page.read_text()


def test_the_doctor_passes_without_arguments_on_a_machine_without_gpus(tmp_path):
    page = passing_doctor(tmp_path, CUDA_VISIBLE_DEVICES="-1")
    assert "1 trainer and 1 sampler ranks on the CPU" in page
    assert "experts: 100% of " in page
