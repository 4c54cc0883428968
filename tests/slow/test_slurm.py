"""launch/slurm.sh under a real Slurm on loopback, on one node and on two.

It needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
"""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import yaml

from tests.slow.slurm_cluster import running_cluster
from tests.support.commands import NO_CHECKS, checkpoint_tensors, lines, untimed_metrics

STEPS = 6
JOB = (
    "+experiment=smoke",
    "run.dir=run",
    f"run.steps={STEPS}",
    "checkpoint.every=0",
    "reward.fn=reward.py:digits",
    "reward.timeout_s=3600",
    *NO_CHECKS,
)
# Each node has one slot, so the second layout must use both.
LAYOUTS = {1: (), 2: ("trainer.workers=2", "trainer.ep=2")}

# HOLD_AT lists, for each start of the job, the step that waits for the test. SLOW_STEP ends shortly before the job.
REWARD = """
import os, time
from postrain.tasks.builtin_rewards.functions import digit_share
from pathlib import Path

def digits(completions, **_):
    metrics, start = Path("run/metrics.jsonl"), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    step = str(len(metrics.read_text().splitlines()) if metrics.exists() else 0)
    if os.environ.get("HOLD_AT", "").split()[start : start + 1] == [step]:
        Path(f"held_at_{step}").touch()
        time.sleep(3600)
    if os.environ.get("SLOW_STEP") == step:
        time.sleep(max(0, int(os.environ["POSTRAIN_DEADLINE"]) - 100 - time.time()))
    return digit_share(completions)
"""


@pytest.fixture(scope="module")
def cluster():
    missing = [program for program in ("slurmctld", "slurmd", "sbatch", "munged", "ip") if not shutil.which(program)]
    if missing or os.geteuid():
        pytest.fail("Run this as root, after: apt-get install slurmctld slurmd slurm-client munge iproute2")
    # Slurm's own sockets would not fit under pytest's folder.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, running_cluster(Path(folder)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def submit(cluster, tmp_path_factory):
    def submit(nodes, *options, **environment):
        folder = tmp_path_factory.mktemp("job")
        (folder / "reward.py").write_text(REWARD)
        (scratch := folder / ("long" * 30)).mkdir()
        environment |= {"TMPDIR": scratch, "OMP_WAIT_POLICY": "passive"}  # all nodes share the same few cores
        if nodes > 1:
            environment["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 1}'
        return cluster.submit(folder, (f"--nodes={nodes}", *options), (*JOB, *LAYOUTS[nodes]), **environment)

    return submit


@pytest.fixture(autouse=True)
def empty_queue(cluster):
    """A job that a failed test leaves would hold the nodes."""
    yield
    cluster.run("scancel", "--user=root")


@pytest.fixture(scope="module")
def undisturbed(submit):
    runs = {}

    def run_on(nodes):
        if nodes not in runs:
            job = submit(nodes)
            assert job.outcome() == ("COMPLETED", 0)
            runs[nodes] = job.folder / "run"
        return runs[nodes]

    return run_on


def saved_steps(job):
    return sorted(int(path.name.removeprefix("step_")) for path in job.folder.glob("run/checkpoints/step_*"))


def assert_same_training(run, other):
    assert all(line["grad_norm"] > 0 for line in lines(run / "metrics.jsonl")[1:])
    assert untimed_metrics(run) == untimed_metrics(other)
    torch.testing.assert_close(checkpoint_tensors(run, STEPS), checkpoint_tensors(other, STEPS), atol=0, rtol=0)
    adapter = "adapter/adapter_model.safetensors"
    assert (run / adapter).read_bytes() == (other / adapter).read_bytes()


def assert_nothing_is_left(job):
    (scratch,) = job.folder.glob("long*")
    assert job.cluster.processes_of_jobs() == []
    assert list(scratch.glob("ray*")) == []
    assert [link for link in Path("/tmp").glob("postrain-*") if link.resolve() == scratch] == []
    assert job.cluster.connections_without_a_route() == 0
    assert "Traceback" not in job.log


@pytest.mark.parametrize("nodes", LAYOUTS)
def test_a_job_that_is_warned_and_requeued_twice_ends_with_the_undisturbed_adapter(submit, undisturbed, nodes):
    straight = undisturbed(nodes)
    job = submit(nodes, "--time=60", HOLD_AT="3 5")
    for restarts, step in enumerate((3, 5), 1):
        job.wait_until((job.folder / f"held_at_{step}").exists)
        job.set_time_limit(15)  # the script's own warning is then due
        job.wait_until(lambda restarts=restarts: job.field("Restarts") == str(restarts))
        job.set_time_limit(60)
    assert job.outcome() == ("COMPLETED", 2)
    assert job.log.count("Stopped by SIGUSR1.") == job.log.count("Resuming from") == 2
    assert saved_steps(job) == [2, 4, STEPS]
    assert_same_training(job.folder / "run", straight)
    assert_nothing_is_left(job)


def test_the_head_has_the_address_at_which_other_nodes_know_it(undisturbed):
    config = yaml.safe_load((undisturbed(2) / "config.yaml").read_text())
    assert config["cluster"]["address"] == "127.0.0.2:6379"


@pytest.mark.parametrize("nodes", LAYOUTS)
def test_a_cancelled_job_saves_leaves_nothing_and_is_not_requeued(cluster, submit, nodes):
    job = submit(nodes, HOLD_AT="3")
    job.wait_until((job.folder / "held_at_3").exists)
    assert cluster.processes_of_jobs()
    cluster.run("scancel", job.number)
    assert job.outcome() == ("CANCELLED", 0)
    assert "Step 2 is saved." in job.log
    assert saved_steps(job) == [2]
    assert_nothing_is_left(job)


def test_a_job_leaves_before_a_step_that_would_outlast_it(submit, undisturbed):
    straight = undisturbed(1)
    job = submit(1, "--time=6", "--signal=B:USR1@1", SLOW_STEP="2")
    assert job.outcome() == ("COMPLETED", 1)
    assert "a step with its save needs" in job.log
    assert "SIGUSR1" not in job.log
    assert saved_steps(job) == [2, STEPS]
    assert_same_training(job.folder / "run", straight)


def test_a_job_that_is_warned_before_its_first_step_ends_is_not_requeued(submit):
    job = submit(1, "--time=60", HOLD_AT="1")
    job.wait_until((job.folder / "held_at_1").exists)
    job.set_time_limit(15)
    assert job.outcome() == ("FAILED", 0)
    assert "This job had no time to save a step" in job.log
    assert_nothing_is_left(job)
