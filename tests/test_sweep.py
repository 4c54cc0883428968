"""Which arms a command line gives, and in which folders. tests/end_to_end trains them."""

import sys
from pathlib import Path

import pytest

from postrain import run
from postrain.session import Session

GRID = "hydra:\n  sweeper:\n    params:\n      algo.kl.coef: 0,0.02\n      run.seed: range(2)\n      run.steps: 9\n"
ARMS = [f"algo.kl.coef={kl},run.seed={seed}" for kl in (0, 0.02) for seed in (0, 1)]


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """Gives each config that a command trains, by its folder under `sweep`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    (tmp_path / "experiment").mkdir()

    def command(*arguments, yaml=""):
        configs = []
        (tmp_path / "experiment/mine.yaml").write_text(f"defaults:\n  - smoke\n  - _self_\n{yaml}")
        monkeypatch.setattr(Session, "train", lambda _, config: configs.append(config))
        monkeypatch.setattr(sys, "argv", ["run", "-cd", ".", "+experiment=mine", "run.dir=sweep", *arguments])
        run.main()
        return {str(Path(each.run.dir).absolute().relative_to(tmp_path / "sweep")): each for each in configs}

    return command


@pytest.mark.parametrize(("arguments", "mode"), [(["-m"], ""), ([], "  mode: MULTIRUN\n")])
def test_every_arm_of_an_experiments_own_sweep_trains(trained, arguments, mode):
    arms = trained(*arguments, yaml=GRID + mode)
    assert list(arms) == ARMS
    assert [(arm.algo.kl.coef, arm.run.seed, arm.run.steps) for arm in arms.values()] == [
        (kl, seed, 9) for kl in (0, 0.02) for seed in (0, 1)
    ]


def test_the_command_line_narrows_and_widens_such_a_sweep(trained):
    arms = trained("run.seed=5", "optim.lr=1,2", "-m", yaml=GRID)
    assert list(arms) == [f"algo.kl.coef={kl},optim.lr={lr}" for kl in (0, 0.02) for lr in (1, 2)]
    assert {arm.run.seed for arm in arms.values()} == {5}


def test_a_sweep_that_is_declared_and_not_asked_for_is_mentioned(trained, capsys):
    assert list(trained(yaml=GRID)) == ["."]
    assert "Add -m" in capsys.readouterr().out


@pytest.mark.parametrize(
    "values",
    [("a/b", "a_b"), ("~/é", "~/è"), ("s/a=0,b=1/x", "s/a=1,b=1/x"), ("x/" * 200 + "a", "x/" * 200 + "b")],
    ids=["one name", "unquoted", "arms of a sweep", "long"],
)
def test_each_path_of_a_sweep_gets_a_folder_of_its_own(trained, values):
    arms = trained(f"lora.init_from={','.join(values)}", "-m")
    assert tuple(arm.lora.init_from for arm in arms.values()) == values
    for name in arms:
        Path("sweep", name).mkdir()


def test_null_and_lists_keep_their_meaning_beside_a_path_that_needs_quotes(trained):
    assert [arm.lora.init_from for arm in trained("lora.init_from=null,s/a=1/x", "-m").values()] == [None, "s/a=1/x"]
    arms = trained("data.train=[~/a,'b'],[~/c]", "-m")
    assert [arm.data.train for arm in arms.values()] == [["~/a", "b"], ["~/c"]]


def test_a_sweep_in_the_home_folder_makes_no_folder_named_tilde(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert len(trained("run.dir=~/sweep", "run.seed=0,1", "-m")) == 2
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize(
    ("arguments", "yaml", "message"),
    [
        (["run.dir=a,b"], "", "run.dir cannot be swept"),
        ([], GRID + "      +optim.lrr: 1,2\n", "no setting optim.lrr"),
        (["data.train=choice(~/a,~/b)"], "", "Cannot read the argument"),
        ([], GRID + "      lora.init_from: ~/a,~/b\n", "Cannot read the argument"),
        (["data.system_prompt=Oui, très"], "", "Cannot read the argument"),
    ],
)
def test_a_sweep_that_would_lose_arms_is_refused(trained, arguments, yaml, message):
    with pytest.raises(SystemExit, match=message):
        trained(*arguments, "-m", yaml=yaml)


def test_a_swept_experiment_with_a_sweep_of_its_own_is_refused(trained, monkeypatch, tmp_path):
    trained(yaml=GRID)
    monkeypatch.setattr(sys, "argv", ["run", "-m", "-cd", ".", "+experiment=smoke,mine", "run.dir=sweep"])
    with pytest.raises(SystemExit, match=r"algo\.kl\.coef would not vary"):
        run.main()
