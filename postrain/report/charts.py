"""The report's figures."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from postrain.algo.attribution import TERMS
from postrain.monitor.console import SET_REWARD
from postrain.report.arms import Arm, Lines

CURVES = {
    "reward/mean": "Reward",
    "eval/reward": "Held-out reward",
    "loss": "Loss",
    "eval/loss": "Held-out loss",
    "teacher/kl": "KL to the teacher",
    "entropy": "Entropy (nats)",
    "reward/zero_variance": "Groups with equal rewards",
    "kl": "KL to the reference",
    "grad_norm": "Gradient norm",
    "clip_share": "Clipped tokens",
    "length/mean": "Completion tokens",
    "length/truncated": "Truncated completions",
    "tools/calls": "Tool calls per episode",
    "tools/malformed": "Malformed calls per episode",
    "tools/errors": "Tool errors per episode",
    "repetition": "Repetition",
    "mismatch/abs": "Sampler/trainer mismatch",
    "mismatch/routes": "Routes that differ",
    "experts/load": "Busiest expert over the mean",
    "lr": "Learning rate",
    "time/step": "Seconds per step",
}
_LARGEST = 1e300  # matplotlib overflows on the limits of an axis beyond this
_TERM_COLOURS = ("#9aa5b1", "#0072b2", "#d55e00")


def colour(arm: int) -> str:
    return matplotlib.colors.to_hex(matplotlib.colormaps["tab10"](arm % 10))


def _points(lines: Lines, key: str) -> tuple[list[float], list[float]]:
    shown = [line for line in lines if key in line]
    return [line["step"] for line in shown], [max(-_LARGEST, min(line[key], _LARGEST)) for line in shown]


def _tidy(axes: Any, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=10)
    axes.set_xlabel("step", fontsize=8)
    axes.tick_params(labelsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)


def draw_curve(axes: Any, arms: Sequence[Arm], key: str) -> None:
    """Draws one metric of all arms on matplotlib axes. Steps that a rollback undid are dotted.

    A held-out reward has its 95% interval as a band. That of one set has no title, as the set's name is the user's.
    """
    for number, arm in enumerate(arms):
        steps, values = _points(arm.metrics, key)
        axes.plot(steps, values, color=colour(number), linewidth=1.3, marker="." if len(steps) < 12 else None)
        steps, lows = _points(arm.metrics, f"{key}_low")
        axes.fill_between(steps, lows, _points(arm.metrics, f"{key}_high")[1], color=colour(number), alpha=0.15, lw=0)
        for lines in arm.abandoned:
            axes.plot(*_points(lines, key), color=colour(number), linewidth=1.3, linestyle=":")
    _tidy(axes, CURVES.get(key, ""))


def _svg(figure: Figure) -> str:
    figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()[text.getvalue().index("<svg") :]


def _panel() -> tuple[Figure, Any]:
    figure = Figure((3.8, 2.4), layout="constrained")
    return figure, figure.subplots()


def _curve(arms: Sequence[Arm], key: str) -> str:
    figure, axes = _panel()
    draw_curve(axes, arms, key)
    return _svg(figure)


def curves(arms: Sequence[Arm]) -> dict[str, str]:
    """Returns an SVG chart, by its title, for each metric that some arm has."""
    return {title: _curve(arms, key) for key, title in CURVES.items() if any(arm.last(key) is not None for arm in arms)}


def set_curves(arms: Sequence[Arm]) -> dict[str, str]:
    """Returns an SVG chart of each held-out set's reward, by the set's name."""
    keys = dict.fromkeys(key for arm in arms for line in arm.metrics for key in line)
    return {match[1]: _curve(arms, key) for key in keys if (match := SET_REWARD.fullmatch(key))}


def gradient_shares(lines: Lines, title: str) -> str:
    """Returns an SVG chart that stacks each loss term's share of the gradient over the steps."""
    figure, axes = _panel()
    keys = [f"grad_share/{term}" for term in TERMS]
    lines = [line for line in lines if all(key in line for key in keys)]
    steps = [line["step"] for line in lines]
    bottom = [0.0] * len(lines)
    for term, key, fill in zip(TERMS, keys, _TERM_COLOURS, strict=True):
        top = [below + line[key] for below, line in zip(bottom, lines, strict=True)]
        axes.fill_between(steps, bottom, top, step="mid", color=fill, linewidth=0, label=term)
        bottom = top
    axes.set_ylim(0, 1)
    figure.legend(loc="outside lower center", ncols=3, fontsize=8, frameon=False)
    _tidy(axes, title)
    return _svg(figure)
