"""Trains the three arms. Whatever is finished already is not done again."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from postrain.config import Config, changed
from postrain.hydra_config import load_config
from postrain.session import Session

ARMS = {"nvfp4": "postrain, NVFP4 experts", "bf16": "postrain, bfloat16", "trl": "TRL, bfloat16"}
_TASK = Path(__file__).parents[2] / "examples" / "second_largest.py"
_SETTINGS = "+experiment=second_largest run.steps=16 eval.every=8 eval.size=256 checkpoint.every=4"


def write_task(root: Path) -> None:
    subprocess.run([sys.executable, _TASK, root / "data"], check=True)


def run_folder(root: Path, arm: str, seed: int) -> Path:
    return root / arm / f"seed={seed}"


def configure(root: Path, arm: str, seed: int, overrides: Sequence[str]) -> Config:
    own = {
        "run.dir": str(run_folder(root, arm, seed)),
        "run.seed": seed,
        "data.train": str(root / "data" / "train.jsonl"),
        "data.eval": str(root / "data" / "eval.jsonl"),
        "model.quantize": arm == "nvfp4",
    }
    return changed(load_config([*_SETTINGS.split(), *overrides]), own)


def evaluated_steps(config: Config) -> list[int]:
    return [*range(0, config.run.steps, config.eval.every), config.run.steps]


def train_in_trl(root: Path, seed: int, overrides: Sequence[str]) -> None:
    """Trains in a process of its own, whose memory is free again before any engine loads."""
    config = configure(root, "trl", seed, overrides)
    if not (Path(config.run.dir) / f"checkpoint-{config.run.steps}" / "trainer_state.json").exists():
        subprocess.run([sys.executable, "-m", "benchmarks.learning.trl_arm", root, str(seed), *overrides], check=True)


def evaluate_trl(session: Session, config: Config) -> None:
    """Scores TRL's adapters as the other arms' are scored, each in a run of no steps on the bfloat16 base."""
    folder = Path(config.run.dir)
    for step in evaluated_steps(config):
        scored = folder / f"eval-{step}"
        adapter = str(folder / f"checkpoint-{step}") if step else None
        if not any(scored.glob("eval/*.jsonl")):
            session.train(changed(config, {"run.dir": str(scored), "run.steps": 0, "lora.init_from": adapter}))


def train(root: Path, arms: Sequence[str], seeds: Sequence[int], overrides: Sequence[str]) -> None:
    for seed in seeds if "trl" in arms else ():
        train_in_trl(root, seed, overrides)
    with Session() as session:
        for arm in (arm for arm in ARMS if arm in arms):
            for seed in seeds:
                config = configure(root, arm, seed, overrides)
                if arm == "trl":
                    evaluate_trl(session, config)
                else:
                    session.train(config)
