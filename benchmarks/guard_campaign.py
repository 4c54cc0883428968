"""Trains the tiny model, healthily and into each kind of collapse, and tallies what the guard says.

    python -m benchmarks.guard_campaign [--seeds 200 210]

The guard's thresholds were set with seeds below 200.
"""

import argparse
import contextlib
import io
import json
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from postrain.config import Config, changed
from postrain.guard.actions import GuardStop
from postrain.hydra_config import load_config
from postrain.session import Session
from postrain.store.events import Event, read_events
from postrain.store.run_folder import RunFolder

REWARDS = Path(__file__).absolute().with_name("campaign_rewards.py")
_MOST_EXTRA_STEPS = 80


@dataclass(frozen=True)
class Scenario:
    reward: str
    settings: dict[str, Any]
    start: str | None = None  # the scenario whose adapter it starts from
    blames: str | None = None  # the settings that the guard must name, between spaces; None for a healthy run
    until: float | None = None  # it is extended until it has this reward, so that there is something to lose


SCENARIOS = {
    "learns": Scenario("varied_digits", {}),
    "learns to stop": Scenario("short", {}, until=0.5),
    "solves": Scenario("digits", {"optim.lr": 5e-3}, "learns", until=0.85),
    "solved, regularized": Scenario("digits", {"algo.kl.coef": 1e-3, "optim.lr": 3e-4, "run.steps": 12}, "solves"),
    "flat": Scenario("flat", {"run.steps": 12}),
    "noisy": Scenario("noisy", {"optim.lr": 1e-3}),
    "KL": Scenario("digits", {"algo.kl.coef": 2.0}, "solves", "algo.kl.coef"),
    "entropy bonus": Scenario("digits", {"algo.entropy.coef": 1.0}, "solves", "algo.entropy.coef"),
    "weight decay": Scenario("digits", {"optim.weight_decay": 90.0}, "solves", "optim.weight_decay"),
    "learning rate": Scenario("digits", {"optim.lr": 1.0}, "solves", "optim.lr"),
    "length": Scenario("long", {"optim.lr": 3e-2}, "learns to stop", "algo.overlong_tokens algo.overlong_penalty"),
    "overflow": Scenario("huge", {"algo.loss": "dr_grpo"}, None, "algo.scale_advantages"),
}


def configure(root: Path, name: str, seed: int) -> Config:
    scenario = SCENARIOS[name]
    prompts = root / "prompts.jsonl"
    if not prompts.exists():
        prompts.write_text("".join(json.dumps({"prompt": f"{number}="}) + "\n" for number in range(100)))
    start = None if scenario.start is None else str(root / str(seed) / scenario.start / "adapter")
    settings = {
        "run.dir": str(root / str(seed) / name),
        "run.seed": seed,
        "run.steps": 20,
        "data.train": str(prompts),
        "reward.fn": f"{REWARDS}:{scenario.reward}",
        "lora.init_from": start,
        "rollout.max_tokens": 4,
        "eval.size": 0,
        "guard.action": "stop" if scenario.blames else "warn",
        "checkpoint.every": 0,
        "checks.audit": False,
        "checks.serving": False,
    }
    return changed(load_config(["+experiment=smoke"]), settings | scenario.settings)


def play(session: Session, config: Config, until: float | None = None) -> list[Event]:
    folder = RunFolder(config.run.dir)
    with contextlib.suppress(GuardStop), contextlib.redirect_stdout(io.StringIO()):
        for steps in range(config.run.steps, config.run.steps + _MOST_EXTRA_STEPS, 5):
            session.train(changed(config, {"run.steps": steps}))
            if until is None or fmean(line["reward/mean"] for line in folder.read_metrics()[-3:]) >= until:
                break
    return read_events(folder.events)


def is_right(scenario: Scenario, events: list[Event]) -> bool:
    return [list(event.overrides) for event in events] == ([scenario.blames.split()] if scenario.blames else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(200, 210), metavar=("FIRST", "END"))
    parser.add_argument("--dir", type=Path, help="keeps the runs there")
    arguments = parser.parse_args()
    seeds = range(*arguments.seeds)
    right = Counter[str]()
    kinds = {name: Counter[str]() for name in SCENARIOS}
    with tempfile.TemporaryDirectory() as scratch, Session() as session:
        (root := arguments.dir or Path(scratch)).mkdir(exist_ok=True)
        for seed in seeds:
            for name, scenario in SCENARIOS.items():
                events = play(session, configure(root, name, seed), scenario.until)
                right[name] += is_right(scenario, events)
                kinds[name].update(event.kind for event in events)
                if not is_right(scenario, events):
                    print(f"Seed {seed}, {name}: {events or 'no alarm'}", flush=True)
    for name in SCENARIOS:
        print(f"{name:<28}{right[name]}/{len(seeds)} right  {dict(kinds[name]) or ''}")


if __name__ == "__main__":
    main()
