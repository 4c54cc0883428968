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
        ("rollout.dp=3", "rollout.dp=3 is impossible: 3 does not divide the 8 experts.*\n  rollout.tp=1 rollout.dp=4"),
        ("rollout.tp=3", "rollout.tp=3 is impossible.*\n  rollout.tp=2"),
        ("model.path=./nowhere", "neither a model folder nor a hub name"),
        ("data.train=nowhere.jsonl", "no file nowhere.jsonl"),
        ("env.agent=a.py:f env.tools=a.py:g", "env.tools and env.agent are two kinds of episode"),
        ("algo.loss=sftt", "neither file.py:function nor built in. Did you mean sft"),
        ("algo.loss=sft algo.epochs=3", "For more passes over the data, raise run.steps"),
        ("algo.loss=sft algo.kl.coef=0.1", "sft cannot use algo.kl.coef"),
        ("algo.loss=sft eval.generate=true reward.fn=null", "reward.fn may be empty only where"),
        ("algo.loss=sft data.completion_column=reply", "no conversation or column reply"),
        ("algo.loss=sft checkpoint.best=eval/loss", "would keep the worst checkpoint"),
        ("algo.loss=sft checkpoint.best=eval/reward", "in SFT eval.generate=true"),
        ("data.completion_column=reply", "needs algo.loss=sft"),
        ("algo.loss=a.py:f algo.clip_high=0.3", "Set algo.clip_high=null"),
        ("algo.loss=nowhere.py:f", "algo.loss: there is no file nowhere.py"),
        ("algo.advantage=a.py:f algo.scale_advantages=false", "a part of the built-in algo.advantage"),
        ("teacher.coef=2", "need teacher.adapter or teacher.url"),
        ("teacher.adapter=a teacher.url=b", "two teachers"),
        ("teacher.adapter=nowhere", "nowhere/adapter_config.json"),
        ("teacher.url=localhost:8000", "teacher.url must be the server's base URL"),
        ("teacher.url=b rollout.temperature=0.7", "set rollout.temperature=1"),
        ("teacher.adapter=a reward.fn=null algo.loss=dapo", "set algo.resample=0"),
        ("rollout.carry_over_steps=1", "rollout.carry_over_steps needs rollout.carry_over=true"),
        ("rollout.carry_over=true rollout.carry_over_groups=5", "must be at most rollout.prompts_per_step"),
        ("rollout.carry_over=true rollout.max_staleness=2", "bound for carry-over is rollout.carry_over_steps"),
        (
            "rollout.carry_over=true rollout.max_staleness=1 cluster.colocate=false env.agent=a.py:f env.concurrency=4",
            "would exceed env.concurrency",
        ),
        ("env.port=8000", "env.port needs env.agent"),
        ("env.tools=a.py:g reward.fn=null", "reward.fn may be empty only where"),
        ("judge.model=wise", r"judge.\* need judge among reward.fn"),
        ("reward.fn=judge", "needs judge.url"),
        ("reward.fn=judge judge.url=localhost:8000 judge.model=a judge.rubric=b", "must be the server's base URL"),
        ("reward.fn=judge judge.url=http://a judge.model=a judge.rubric=b judge.key_variable=sk-1", "not hold the key"),
        ("checkpoint.best=eval/reward eval.size=0", "needs held-out prompts"),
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


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.group_size=1", "rollout.group_size=1 must be a finite number of at least 2."),
        ("optim.lr=inf", "optim.lr=inf must be a finite number of at least 0."),
        ("reward.max_failures=nan", "reward.max_failures=nan must be a finite number of at least 0."),
        ("lora.rank=513", "lora.rank=513 must be at most 512."),
        ("rollout.top_p=0", "rollout.top_p=0.0 must be above 0."),
        ("lora.alpha=inf", "lora.alpha=inf must be finite."),
        ("optim.max_grad_norm=nan", "optim.max_grad_norm=nan must be above 0."),
        ("lora.init_from=' '", "lora.init_from is empty. If a shell variable stands there, it is not set."),
        ("algo.kl.coef=-1", "algo.kl.coef=-1.0 must be a finite number of at least 0."),
        ("algo.entropy.schedule.floor=2", "algo.entropy.schedule.floor=2.0 must be at most 1."),
        ("algo.ratio=word", "algo.ratio=word is not supported. Choose from: sequence, token."),
    ],
)
def test_a_value_outside_its_limits_is_refused(override, message):
    with pytest.raises(PostrainError) as refusal:
        load_config(["+experiment=smoke", override])
    assert str(refusal.value) == message


def test_values_on_their_limits_are_accepted():
    overrides = ["rollout.group_size=2", "lora.rank=512", "optim.max_grad_norm=inf", "algo.ratio=null"]
    assert load_config(["+experiment=smoke", *overrides]).lora.rank == 512
