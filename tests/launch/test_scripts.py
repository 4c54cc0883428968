"""The launch scripts, with stand-ins for Slurm's commands."""

import os
import shutil
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from postrain.hydra_config import load_config

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_shell_scripts_pass_shellcheck():
    scripts = ["launch/slurm.sh", ".ci/run", "tests/slow/slurm_cluster.sh"]
    result = subprocess.run(["shellcheck", *scripts], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def slurm(folder, nodes, *arguments, train="true", state="RUNNING", end="1800000000", **stand_ins):
    """The script's exit status, and the commands that it ran. As on Debian, a node's own name is 127.0.1.1."""
    bodies = {
        "scontrol": f"""if [ "$2" = node ]; then echo " NodeAddr=$3-ib Port=1"; else printf '%s\\n' {nodes}; fi""",
        "squeue": f"if [[ $* == *%e ]]; then echo {end}; else echo {state}; fi",
        "srun": 'while [[ $1 == --* ]]; do [[ $1 != --nodelist=* ]] || export NODE=${1#*=}; shift; done; "$@"',
        "getent": 'if [ "$2" = "${NODE:-a}-ib" ]; then echo 127.0.1.1 STREAM; else echo 127.0.0.2 STREAM; fi',
        "ray": "",
        "python": f"""case $2 in
            postrain.run) echo "deadline $POSTRAIN_DEADLINE" >> {folder}/calls; {train};;
            postrain.cluster.start) cat; sleep 0.2; echo "$3 has ended" >> {folder}/calls;;
        esac""",
    }
    for name, body in (bodies | stand_ins).items():
        (folder / name).write_text(f'#!/bin/bash\necho {name} "$@" >> {folder}/calls\n{body}\n')
        (folder / name).chmod(0o755)
    (folder / "calls").touch()
    allocation = {"SLURM_JOB_NODELIST": "any", "SLURM_CPUS_ON_NODE": "4", "SLURM_JOB_ID": "7", "POSTRAIN_DEADLINE": "1"}
    environment = os.environ | allocation | {"PATH": f"{folder}:{os.environ['PATH']}"}
    command = ["env", "--default-signal", "bash", ROOT / "launch/slurm.sh", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, timeout=60)
    return result.returncode, (folder / "calls").read_text()


def test_slurm_starts_ray_on_each_node_at_the_address_that_other_nodes_have_for_the_head(tmp_path):
    status, calls = slurm(tmp_path, "a b c", "run.dir=x")
    assert status == 0
    assert "getent ahostsv4 a-ib" in calls
    assert "--nodelist=a python -m postrain.cluster.start head 127.0.0.2:6379" in calls
    assert "--ntasks=2 --cpus-per-task=4 --nodelist=b,c python -m postrain.cluster.start worker 127.0.0.2:6379" in calls
    assert "python -m postrain.run run.dir=x cluster.address=127.0.0.2:6379" in calls


def test_slurm_lets_the_nodes_clean_up_before_it_requeues(tmp_path):
    *_, one, other, _, last = slurm(tmp_path, "a b", "run.dir=x", train="sleep 1; exit 75")[1].splitlines()
    assert ({one, other}, last) == ({"head has ended", "worker has ended"}, "scontrol requeue 7")


@pytest.mark.parametrize(("end", "passed"), [("1800000000", "1800000000"), ("NONE", ""), ("; exit 1", "")])
def test_slurm_tells_the_run_when_the_job_ends(tmp_path, end, passed):
    assert f"deadline {passed}\n" in slurm(tmp_path, "a", "run.dir=x", end=end)[1]


@pytest.mark.parametrize(
    "stand_ins",
    [{"getent": "exit 2"}, {"ray": "exit 1", "python": "true"}, {"ray": "kill -USR1 $PPID"}],
    ids=["no address", "no head", "warned already"],
)
def test_slurm_fails_without_a_requeue_if_the_run_cannot_begin(tmp_path, stand_ins):
    status, calls = slurm(tmp_path, "a b", "run.dir=x", **stand_ins)
    assert status == 1
    assert "postrain.run" not in calls
    assert "requeue" not in calls


@pytest.mark.parametrize(
    ("train", "state", "status", "requeued"),
    [
        ("trap 'exit 75' USR1; sleep 0.3; kill -USR1 $PPID; for _ in {1..50}; do sleep 0.1; done", "RUNNING", 75, True),
        ("trap 'exit 75' TERM; sleep 0.3; kill -TERM $PPID; for _ in {1..50}; do sleep 0.1; done", "RUNNING", 75, True),
        ("trap 'exit 75' USR2; sleep 0.3; kill -USR2 $PPID; for _ in {1..50}; do sleep 0.1; done", "RUNNING", 75, True),
        (
            "trap 'exit 129' HUP; sleep 0.3; kill -INT $PPID; for _ in {1..50}; do sleep 0.1; done",
            "RUNNING",
            129,
            False,
        ),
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
