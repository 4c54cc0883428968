"""A stored run of format 1 is resumed twice: undisturbed, and with one fault of each kind."""

import pickle
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import command, lines
from tests.support.stored import FORMAT_1, STORED_JOB, STORED_RUN
from tests.test_trust import Touches

FAULTS = (
    "kill-rollout:sampling,reward-edited:sync,fill-disk:saving,freeze-rollout:sync,sighup:training,"
    "kill-trainer:training,kill-driver:saving"
)


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"]).returncode:
        pytest.skip("needs a mount namespace, for a disk to fill")
    root = tmp_path_factory.mktemp("faults")
    start = shutil.copytree(STORED_RUN, root / "start")
    # torch.distributed.checkpoint's usual reader would unpickle this file.
    (start / "checkpoints/step_000002/.metadata").write_bytes(pickle.dumps(Touches(root / "ran")))
    arguments = ("--dir", root / "runs", "--start", start, "--faults", FAULTS, *STORED_JOB)
    return root, command("benchmarks.fault_campaign", *arguments, cwd=Path(__file__).parents[2], timeout=1800)


def test_a_run_with_faults_ends_bit_for_bit_as_one_without(campaign):
    root, output = campaign
    assert "After 7 faults" in output
    first, second = (root / f"runs/{name}/adapter/adapter_model.safetensors" for name in ("undisturbed", "run_0"))
    assert first.read_bytes() == second.read_bytes() != (STORED_RUN / "adapter" / first.name).read_bytes()


def test_each_message_names_the_actor_and_the_cause(campaign):
    printed = (campaign[0] / "runs/run_0.log").read_text()
    for message in ("rollout-0-0 died during generate", "died during train_step", "rollout-0-0 froze", "No space left"):
        assert message in printed


def test_a_checkpoint_of_format_1_goes_on_as_its_run_did(campaign):
    resumed = lines(campaign[0] / "runs/undisturbed/metrics.jsonl")
    assert resumed[:2] == lines(STORED_RUN / "metrics.jsonl")
    next_steps = lines(FORMAT_1 / "next_steps.jsonl")
    for got, wanted in zip(resumed[2 : 2 + len(next_steps)], next_steps, strict=True):
        assert {key: got[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)
    assert not (campaign[0] / "ran").exists()
