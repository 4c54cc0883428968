"""The GLM-5.2 recipe on a Ray cluster of two nodes, both on loopback."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from safetensors.torch import load_file, save_file

from postrain.cluster.start import LOOPBACK, actor_environment, prepare_home
from postrain.models.quantize import quantize_model
from postrain.models.tiny import TINY_GLM, write_random_model
from tests.support.commands import command, lines
from tests.support.models import add_own_code

# `ray start` joins a cluster only under a switch with which the rest of Ray finds its own address by connecting to a
# public one. So only the command itself sees that switch on.
RAY = """
import types, ray.scripts.scripts as cli
cli.ray_constants = types.SimpleNamespace(**vars(cli.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
cli.main()
"""


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    """Each node has one slot, so a job of two must use both."""
    home, port, nodes = tmp_path_factory.mktemp("r"), free_port(), []
    prepare_home(home)
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    environment = os.environ | actor_environment(on_loopback=True) | {"HOME": str(home), "PYTHONUNBUFFERED": "1"}
    environment["RAY_USAGE_STATS_REPORT_URL"] = f"http://{LOOPBACK}:{free_port()}"
    environment["RES_OPTIONS"] = "attempts:0"  # PyTorch's TCP rendezvous would ask DNS for the name of 127.0.0.1
    start = [sys.executable, "-c", RAY, "start", "--block", "--num-cpus=1", f"--node-ip-address={LOOPBACK}"]
    start += ["--num-gpus=0", "--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
    head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={home}"]
    try:
        for number, arguments in enumerate((head, [f"--address={LOOPBACK}:{port}"])):
            with (log := home / f"{number}.log").open("w") as file:
                nodes.append(subprocess.Popen([*start, *arguments], env=environment, stdout=file, stderr=file))
            while "Ray runtime started" not in log.read_text():
                assert nodes[-1].poll() is None, log.read_text()
                time.sleep(0.2)
        yield f"{LOOPBACK}:{port}"
    finally:
        for node in nodes:
            with suppress(psutil.NoSuchProcess):
                for process in [*psutil.Process(node.pid).children(recursive=True), node]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            node.wait()


def write_guessing_model(folder):
    """The tiny GLM with a liking for 0, 1 and the end of its text, so that some of its answers are right."""
    write_random_model(source := folder.with_suffix(".bf16"), TINY_GLM)
    tensors = load_file(source / "model.safetensors")
    tensors["model.embed_tokens.weight"][:, 0] = 6
    tensors["lm_head.weight"][[15, 16, 256], 0] = 1.5
    save_file(tensors, source / "model.safetensors")
    quantize_model(source, folder, "experts")


def test_the_glm_recipe_trains_on_two_nodes_with_two_replicas(cluster, tmp_path):
    write_guessing_model(tmp_path / "model")
    ran = add_own_code(tmp_path / "model")
    rows = [{"prompt": f"What is {number} mod 2?", "solution": str(number % 2)} for number in range(10)]
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    overrides = f"""
        model.path=./model model.dtype=float32 data.train=sums.jsonl cluster.device=cpu cluster.address={cluster}
        trainer.workers=2 trainer.tp=2 trainer.ep=2 trainer.micro_batch_tokens=256 rollout.workers=2 rollout.tp=1
        rollout.prompts_per_step=3 rollout.max_prompt_tokens=88 rollout.max_tokens=3 eval.size=2
        run.steps=2 run.dir=run cluster.sync=collective
    """
    command("postrain.run", "+experiment=glm_nvfp4", *overrides.split(), cwd=tmp_path)
    _, *steps = lines(tmp_path / "run/metrics.jsonl")
    assert [line["step"] for line in steps] == [1, 2]
    assert all(line["mismatch/abs"] < 1e-3 and line["mismatch/routes"] < 0.01 for line in steps)
    assert any(line["grad_norm"] > 0 for line in steps)
    audits = json.loads((tmp_path / "run/memory.json").read_text())["after_first_step"]
    assert audits.keys() == {"trainer-0", "trainer-1", "rollout-0-0", "rollout-1-0"}
    assert not ran.exists()
    token = os.environ["RAY_AUTH_TOKEN"].encode()
    assert not [path for path in (tmp_path / "run").rglob("*") if path.is_file() and token in path.read_bytes()]
