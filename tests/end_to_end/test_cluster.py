"""The GLM-5.2 recipe on a Ray cluster of two nodes, both on loopback."""

import json
import os

import pytest
from safetensors.torch import load_file, save_file

from postrain.models.quantize import quantize_model
from postrain.models.tiny import TINY_GLM, write_random_model
from tests.support.cluster import ray_cluster, write_parities
from tests.support.commands import command, lines
from tests.support.models import add_own_code


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    """The nodes that launch/slurm.sh starts, under a long TMPDIR. Each has one slot, so a job of two must use both."""
    scratch = tmp_path_factory.mktemp("long" * 7)
    environment = {"TMPDIR": str(scratch), "RAY_OVERRIDE_RESOURCES": '{"CPU": 1, "GPU": 0}'}
    with ray_cluster([environment] * 2) as (address, shared):
        for name, value in shared.items():
            monkeypatch.setenv(name, value)
        yield address
    assert not list(scratch.glob("ray*"))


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
    write_parities(tmp_path / "sums.jsonl")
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
    assert all(audits[f"trainer-{rank}"]["bytes"]["shared with the sampler"] for rank in range(2))
    assert not ran.exists()
    token = os.environ["RAY_AUTH_TOKEN"].encode()
    assert not [path for path in (tmp_path / "run").rglob("*") if path.is_file() and token in path.read_bytes()]
