"""Trains a few short runs into the working directory, for `benchmarks.compare_commits`.

It runs against other commits' postrain, so it uses only the names of docs/python.md.
"""

import json
import os
from pathlib import Path

from postrain.config import Config
from postrain.hydra_config import load_config
from postrain.run import train
from postrain.session import Session

_TASK = '''
import os
from pathlib import Path

import psutil

def digits(completion_ids):
    return [sum(15 <= token < 25 for token in ids) / len(ids) for ids in completion_ids]

def starts_with_digit(completion_ids):
    """Most groups agree, so that dynamic sampling has some to replace."""
    return [float(15 <= ids[0] < 25) for ids in completion_ids]

def overflowing(completion_ids):
    """Overflows in step 6, until the guard has rolled back."""
    late = Path("rollback/samples/step_000005.jsonl").exists() and not Path("rollback/guard.json").exists()
    return [(1e40 if late else 1) * reward for reward in digits(completion_ids)]

def killing(completion_ids):
    """Kills the sampler once, in the second step."""
    if Path("killed_sampler/samples/step_000001.jsonl").exists() and not Path("killed").exists():
        Path("killed").touch()
        for process in psutil.Process(int(Path("driver").read_text())).children(recursive=True):
            if os.path.realpath(f"/proc/{process.pid}/fd/1").endswith("rollout-0-0.log"):
                process.kill()
    return digits(completion_ids)

class Talker:
    def reset(self, prompt, row):
        self.turns = 0
        return prompt

    def step(self, text):
        self.turns += 1
        return ("!" if self.turns < 3 else None), 0.25
'''
_COMMON = """+experiment=smoke run.steps=4 data.train=train.jsonl data.eval=eval.jsonl eval.size=4 eval.every=2
    reward.fn=task.py:digits reward.workers=1 checkpoint.every=2
    checks.serving=false checks.longest_step=false checks.audit=false"""
# Each run is a job or two, on engines that they share.
_ON_ONE_RANK = [
    ("single_turn", "algo.kl.coef=0.02 algo.entropy.coef=0.01"),
    ("dynamic_sampling", "algo.loss=dapo algo.overlong_tokens=0 reward.fn=task.py:starts_with_digit"),
    ("rollback", "algo.loss=dr_grpo guard.action=rollback run.steps=7 reward.fn=task.py:overflowing"),
    ("resume", "run.steps=2"),
    ("resume", ""),
    ("killed_sampler", "reward.fn=task.py:killing"),
]
# One sequence at a time, as timing decides which conversations share a batch, and so their rounding.
_MULTI_TURN = "env.cls=task.py:Talker rollout.max_sequences=1 rollout.max_tokens=48 rollout.group_size=4 run.steps=2"


def _config(name: str, overrides: str) -> Config:
    return load_config([*_COMMON.split(), *overrides.split(), f"run.dir={name}"])


def main() -> None:
    Path("task.py").write_text(_TASK)
    Path("driver").write_text(str(os.getpid()))
    for name, numbers in (("train", range(10, 60)), ("eval", range(60, 64))):
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"prompt": str(number)}) + "\n" for number in numbers))
    with Session() as session:
        for name, overrides in _ON_ONE_RANK:
            session.train(_config(name, overrides))
    train(_config("multi_turn", _MULTI_TURN))
    train(_config("expert_parallel", "trainer.workers=2 trainer.ep=2"))


if __name__ == "__main__":
    main()
