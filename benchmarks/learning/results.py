"""Reads the arms' folders, and gives one table and one plot with 95% intervals over the seeds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from benchmarks.learning.arms import ARMS, evaluated_steps
from postrain.config import Config
from postrain.report.charts import colour
from postrain.store.run_folder import RunFolder, read_sample_file
from postrain.support.files import read_json


@dataclass(frozen=True)
class Curves:
    """One seed of one arm."""

    held_out: dict[int, float]  # the share of right answers, by step
    training: list[float]  # each step's mean reward
    well_formed: float  # the share of held-out answers before training that are a single digit


def read_curves(arm: str, config: Config) -> Curves:
    folder = RunFolder(config.run.dir)
    if arm == "trl":
        files = {step: RunFolder(folder.path / f"eval-{step}").eval_files()[0] for step in evaluated_steps(config)}
        log = read_json(folder.path / f"checkpoint-{config.run.steps}" / "trainer_state.json")["log_history"]
        training = [line["reward"] for line in log if "reward" in line]
    else:
        files = folder.eval_files()
        training = [line["reward/mean"] for line in folder.read_metrics() if "reward/mean" in line]
    samples = {step: read_sample_file(path) for step, path in files.items()}
    answers = [sample["completion"].strip() for sample in samples[0]]
    held_out = {step: fmean(sample["reward"] for sample in own) for step, own in samples.items()}
    return Curves(held_out, training, fmean(len(answer) == 1 and answer.isdigit() for answer in answers))


def _mean_and_margin(by_seed: Sequence) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean over the first axis, and half the width of Student's interval, which is NaN for one seed."""
    values = np.array(by_seed)
    return values.mean(0), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def _cell(by_seed: Sequence[float], sign: str = "") -> str:
    mean, margin = _mean_and_margin(by_seed)
    return f"{mean:{sign}z.2f}" + f" ± {margin:.2f}" * bool(margin > 1e-9)


def table(arms: Mapping[str, Sequence[Curves]]) -> Iterator[str]:
    """Yields Markdown rows. Differences are paired by seed, which decides the prompts."""
    steps = list(next(iter(arms.values()))[0].held_out)
    last = {arm: np.array([curves.held_out[steps[-1]] for curves in seeds]) for arm, seeds in arms.items()}
    titles = ["Arm", "One digit at first", *(f"Step {step}" for step in steps), "Each seed", "Less postrain's bfloat16"]
    yield f"| {' | '.join(titles)} |"
    yield "|---" * len(titles) + "|"
    for arm, seeds in arms.items():
        cells = [
            ARMS[arm],
            f"{seeds[0].well_formed:.0%}",
            *(_cell([curves.held_out[step] for curves in seeds]) for step in steps),
            ", ".join(f"{value:.2f}" for value in last[arm]),
            _cell(last[arm] - last["bf16"], "+") if "bf16" in arms.keys() - {arm} else "",
        ]
        yield f"| {' | '.join(cells)} |"


def plot(arms: Mapping[str, Sequence[Curves]], path: Path) -> None:
    """Draws the means with their intervals as bands, and each seed's held-out curve as a thin line."""
    figure = Figure((9, 3.4), layout="constrained")
    held_out, training = figure.subplots(1, 2, sharey=True)
    for number, (arm, seeds) in enumerate(arms.items()):
        style = {"color": colour(number)}
        evaluated = list(seeds[0].held_out)
        scores = [list(curves.held_out.values()) for curves in seeds]
        rewards = [curves.training for curves in seeds]
        held_out.plot(evaluated, np.transpose(scores), linewidth=0.5, **style)
        for axes, steps, values in ((held_out, evaluated, scores), (training, range(1, evaluated[-1] + 1), rewards)):
            mean, margin = _mean_and_margin(values)
            axes.plot(steps, mean, linewidth=2, label=ARMS[arm] if axes is held_out else None, **style)
            axes.fill_between(steps, mean - margin, mean + margin, alpha=0.1, linewidth=0, **style)
    for axes, title in ((held_out, "Held-out reward"), (training, "Training reward")):
        axes.set(xlabel="step", xticks=evaluated, ylim=(0, 1))
        axes.set_title(title, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(arms), fontsize=9, frameon=False)
    figure.savefig(path, dpi=100)
