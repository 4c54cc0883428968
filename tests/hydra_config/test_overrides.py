"""Paths, text and experiment files as people type and save them."""

from pathlib import Path

import pytest

from postrain.config import changed, value_of
from postrain.errors import PostrainError
from postrain.hydra_config import checked, load_config
from postrain.session import Session

ARM = "runs/sweep/algo.kl.coef=0,algo.entropy.coef=0.01/checkpoints/step_000002"
EXPERIMENT = "# @package _global_\nmodel:\n  path: tiny-glm\ndata:\n  train: é.jsonl\noptim:\n  lr: 3e-4\n"
BODY = EXPERIMENT.partition("\n")[2]


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("data.train=~/x.jsonl", "~/x.jsonl"),
        ("data.train=[~/x.jsonl, données.csv]", ["~/x.jsonl", "données.csv"]),
        ("data.eval=year=2025/part (1).parquet", "year=2025/part (1).parquet"),
        ("run.dir=runs/données", "runs/données"),
        ("run.dir=runs/l'été/${run.name}", "runs/l'été/smoke"),
        (f"lora.init_from={ARM}", ARM),
        ("reward.fn=~/mine.py:score", "~/mine.py:score"),
        ("data.system_prompt=Réponds, et vite!", "Réponds, et vite!"),
        ("data.system_prompt=[INST]", "[INST]"),
        ("data.system_prompt='a, b'", "a, b"),
        ("data.system_prompt=null", None),
        (r"reward.pattern=<a>(\d{1,3})</a>", r"<a>(\d{1,3})</a>"),
        ("reward.pattern=[0-9]", "[0-9]"),
    ],
)
def test_a_value_needs_no_quotes(argument, value):
    key = argument.partition("=")[0]
    config = load_config(["+experiment=smoke", argument, *["reward.fn=regex"] * (key == "reward.pattern")])
    assert value_of(config, key) == value


def test_a_comma_is_part_of_a_path_that_exists(tmp_path):
    (path := tmp_path / "a,b.jsonl").touch()
    assert load_config(["+experiment=smoke", f"data.train={path}"]).data.train == str(path)


def experiment(folder, text):
    (folder / "experiment").mkdir(parents=True)
    (folder / "experiment/mine.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    return load_config(["+experiment=mine", "run.dir=run"], str(folder))


@pytest.mark.parametrize(
    "text",
    [f"\ufeff{EXPERIMENT}", f"---\n{EXPERIMENT}", BODY, f"# Mine.\n{EXPERIMENT}", EXPERIMENT.replace("\n", "\r\n")],
)
def test_an_experiment_reads_the_same_however_it_begins(tmp_path, text):
    config = experiment(tmp_path / "Zoë's", text)
    assert config == experiment(tmp_path / "clean", EXPERIMENT)
    assert (config.optim.lr, config.data.train) == (3e-4, "é.jsonl")


def test_an_experiment_may_build_on_another(tmp_path):
    config = experiment(tmp_path, "defaults:\n  - smoke\n  - _self_\noptim:\n  lr: 0.5\n")
    assert (config.optim.lr, config.model.path) == (0.5, "tiny-glm")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EXPERIMENT.replace("  lr", "\tlr"), r"mine.yaml, line 7 .* not tabs"),
        (EXPERIMENT + "model:\n  dtype: float32\n", "mine.yaml, line 8 .*duplicate key model"),
        (EXPERIMENT + "run:\n  name:\xa0mine\n  steps: 3\n", "no-break spaces"),
        (EXPERIMENT.encode("utf-16"), "mine.yaml is not UTF-8"),
        ("- model\n", "mine.yaml must hold settings by name"),
        ("7\n", "mine.yaml must hold settings by name"),
        (EXPERIMENT + "run.steps: 3\n", "run.steps .*under its section"),
        (EXPERIMENT + "defaults: smoke\n", "defaults must be a list"),
        (EXPERIMENT + "algo:\n", "^algo: "),
        (EXPERIMENT + "  lrr: 1\n", "no setting optim.lrr. Did you mean optim.lr"),
        (EXPERIMENT + "run:\n  name: ${oops\n", "mine.yaml is not a valid config"),
    ],
)
def test_a_broken_experiment_gets_a_short_message(tmp_path, text, message):
    with pytest.raises(PostrainError, match=message) as raised:
        experiment(tmp_path, text)
    assert str(raised.value).count("\n") < 3


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"lora.alpha": float("inf")}, "lora.alpha=inf must be finite"),
        ({"run.dir": ""}, "run.dir is empty"),
        ({"optim.lr": -1.0}, "optim.lr=-1.0 must be"),
        ({"optim.lrr": 1.0}, "no setting optim.lrr"),
        ({"algo.kl.place": "rewards"}, "Did you mean reward"),
        ({"run.steps": 2.5}, "run.steps"),
    ],
)
def test_a_session_checks_its_config(values, message):
    with pytest.raises(PostrainError, match=message), Session() as session:
        session.train(changed(load_config(["+experiment=smoke", "model.path=./nowhere"]), values))


def test_checking_a_config_changes_no_value():
    config = changed(load_config(["+experiment=smoke"]), {"data.system_prompt": r"Use \${x} or ${y}."})
    assert checked(config) == config
    assert checked(changed(config, {"run.dir": Path("a/b"), "optim.max_grad_norm": float("inf")})).run.dir == "a/b"
