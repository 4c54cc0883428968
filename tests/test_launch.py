"""The launch scripts, with stand-ins for Slurm's commands."""

import os
import shutil
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from postrain.hydra_config import load_config

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_shell_scripts_pass_shellcheck():
    result = subprocess.run(["shellcheck", "launch/slurm.sh", ".ci/run"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def slurm(folder, nodes, *arguments, train="true", state="RUNNING"):
    """The script's exit status, and the commands that it ran."""
    bodies = {"scontrol": f"printf '%s\\n' {nodes}", "getent": "echo 127.0.0.1 STREAM", "srun": "", "ray": ""}
    bodies["squeue"] = f"echo {state}"
    for name, body in (bodies | {"python": f'if [ "$1" = -m ]; then {train}; fi'}).items():
        (folder / name).write_text(f'#!/bin/bash\necho {name} "$@" >> {folder}/calls\n{body}\n')
        (folder / name).chmod(0o755)
    (folder / "calls").touch()
    allocation = {"SLURM_JOB_NODELIST": "any", "SLURM_CPUS_ON_NODE": "4", "SLURM_JOB_ID": "7"}
    environment = os.environ | allocation | {"PATH": f"{folder}:{os.environ['PATH']}"}
    result = subprocess.run(["bash", ROOT / "launch/slurm.sh", *arguments], env=environment, capture_output=True)
    return result.returncode, (folder / "calls").read_text()


def test_slurm_starts_ray_on_each_node_and_passes_its_address(tmp_path):
    status, calls = slurm(tmp_path, "a b", "run.dir=x")
    assert status == 0
    assert "--nodelist=a ray start --block --head" in calls
    assert "--nodelist=b ray start --block --address=127.0.0.1:6379" in calls
    assert "python -m postrain.run run.dir=x cluster.address=127.0.0.1:6379" in calls


@pytest.mark.parametrize(
    ("train", "state", "status", "requeued"),
    [
        ("trap 'exit 75' USR1; sleep 0.3; kill -USR1 $PPID; for _ in {1..50}; do sleep 0.1; done", "RUNNING", 75, True),
        ("trap 'exit 75' TERM; sleep 0.3; kill -TERM $PPID; for _ in {1..50}; do sleep 0.1; done", "RUNNING", 75, True),
        ("exit 75", "COMPLETING", 75, False),
        ("exit 130", "RUNNING", 130, False),
        ("exit 1", "RUNNING", 1, False),
        ("true", "RUNNING", 0, False),
    ],
)
def test_slurm_passes_signals_on_and_requeues_a_run_that_was_stopped(tmp_path, train, state, status, requeued):
    got, calls = slurm(tmp_path, "a", "run.dir=x", train=train, state=state)
    assert (got, "scontrol requeue 7" in calls) == (status, requeued)


def test_slurm_needs_a_run_folder_to_resume_from(tmp_path):
    assert slurm(tmp_path, "a", "+experiment=smoke") == (2, "")


def test_the_kuberay_job_has_the_gpus_that_its_recipe_needs():
    job = yaml.safe_load((ROOT / "launch/kuberay.yaml").read_text())["spec"]
    groups = [job["rayClusterSpec"]["headGroupSpec"], *job["rayClusterSpec"]["workerGroupSpecs"]]
    limits = [(g.get("replicas", 1), g["template"]["spec"]["containers"][0]["resources"]["limits"]) for g in groups]
    assert (
        sum(n * int(limit["nvidia.com/gpu"]) for n, limit in limits)
        == load_config(job["entrypoint"].split()[3:]).devices
    )
    assert f"ray=={job['rayClusterSpec']['rayVersion']}\n" in (ROOT / "requirements.lock").read_text()


def test_the_kuberay_jobs_pods_fit_kubernetes_schema():
    job = yaml.safe_load((ROOT / "launch/kuberay.yaml").read_text())["spec"]
    groups = [job["rayClusterSpec"]["headGroupSpec"], *job["rayClusterSpec"]["workerGroupSpecs"]]
    for template in (job["submitterPodTemplate"], *(group["template"] for group in groups)):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **template}
        kubernetes_validate.validate(pod, "1.34", strict=True)
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(pod | {"spec": pod["spec"] | {"volume": []}}, "1.34", strict=True)
