"""Mistakes in the settings are named before anything is loaded."""

import re
from pathlib import Path

import pytest

from postrain.config import Config, flattened
from postrain.errors import PostrainError
from postrain.hydra_config import load_config
from postrain.orchestrator.job import Job

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("configs/experiment/*.yaml")))
def test_every_experiment_loads(name):
    assert load_config([f"+experiment={name}"]).run.name == name


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optim.lrr=1", "no setting optim.lrr. Did you mean optim.lr"),
        ("+optim.lrr=1", "no setting optim.lrr"),
        ("run.steps=many", "run.steps: Value 'many'"),
        ("optim.lr=nan", "optim.lr=nan must be a finite number"),
        ("model.dtype=float16", "Did you mean bfloat16"),
        ("lora.targets=[q_proj]", "has no target q_proj"),
        ("lora.targets=[kv_b_proj]", "cannot include kv_b_proj"),
        ("lora.targets=[wk]", "cannot include wk"),
        (
            "trainer.workers=3 trainer.ep=3",
            "must divide the 8 experts.*\n  trainer.workers=3 trainer.tp=1 trainer.ep=1",
        ),
        ("rollout.tp=3", "rollout.tp=3 is impossible.*\n  rollout.tp=2"),
        ("model.path=./nowhere", "neither a model folder nor a hub name"),
        ("data.train=nowhere.jsonl", "no file nowhere.jsonl"),
        ("reward.fn=exact", "neither file.py:function nor built in"),
    ],
)
def test_a_mistake_is_named(tmp_path, overrides, message):
    with pytest.raises(PostrainError, match=message):
        Job(load_config(["+experiment=smoke", f"run.dir={tmp_path}", *overrides.split()]))
    assert not any(tmp_path.iterdir())


def test_the_docs_describe_exactly_the_keys_that_exist():
    rows = re.findall(r"^\| (`[a-z]+\..*?) \|", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    assert {key for row in rows for key in re.findall(r"`(.*?)`", row)} == {
        re.sub(r"(schedule)\..*", r"\1", key) for key in flattened(Config())
    }
