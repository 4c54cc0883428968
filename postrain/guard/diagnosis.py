"""From the signs of a collapse to a diagnosis: the evidence, the likely cause, and the override to try."""

from dataclasses import dataclass
from typing import Any

from postrain.config import Config, as_overrides
from postrain.guard import symptoms
from postrain.guard.causes import Alarm, likely_cause
from postrain.guard.symptoms import History

_HEALTHY_BELOW = 0.5  # of an alarm's severity


@dataclass(frozen=True)
class Finding:
    kind: str
    step: int
    evidence: str
    cause: str
    overrides: dict[str, Any]  # empty if nothing is left to try
    healthy_version: int  # the last adapter from before the signs began

    def __str__(self) -> str:
        lines = [f"Guard: {self.kind.replace('_', ' ')} at step {self.step}.", self.evidence]
        lines += [f"Likely cause: {self.cause}", *[f"Try: {as_overrides(self.overrides)}"] * bool(self.overrides)]
        return "\n  ".join(lines)


def _severity(line: Any, kind: str) -> float:
    return line.get(f"guard/{kind}", 0.0)


def last_healthy_version(history: History, kind: str, window: int) -> int:
    """The newest adapter whose own samples, and those of the next steps, showed no sign of this kind of collapse."""
    for line in reversed(history):
        if _severity(line, kind) < _HEALTHY_BELOW:
            return max(0, int(line["step"] - line.get("staleness", 0)) - window)
    return 0


def _already_raised(earlier: History, kind: str) -> bool:
    for line in reversed(earlier):
        if not _HEALTHY_BELOW <= (severity := _severity(line, kind)) < 1:
            return severity >= 1
    return False


def examine(history: History, config: Config, repeat: bool = False) -> tuple[dict[str, float], list[Finding]]:
    """The severities to log with the last line, and the alarms: the new ones, or with `repeat` all."""
    found = symptoms.read_signals(history, config.guard.window)
    step = int(history[-1]["step"])
    findings = []
    for kind, sign in found.items():
        if sign.severity >= 1 and (repeat or not _already_raised(history[:-1], kind)):
            before_signs = step - sign.steps - 1 - config.rollout.max_staleness
            healthy = max(0, min(last_healthy_version(history[:-1], kind, config.guard.window), before_signs))
            suspects = [line for line in history if healthy < line["step"] <= max(healthy + 1, step - 1)]
            cause, overrides = likely_cause(Alarm(kind, sign, history, suspects, config))
            findings.append(Finding(kind, step, sign.evidence, cause, overrides, healthy))
    return {f"guard/{kind}": sign.severity for kind, sign in found.items()}, findings
