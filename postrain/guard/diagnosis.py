"""Turns the symptoms of a collapse into a diagnosis: the evidence, the likely cause, and the override to try."""

from dataclasses import dataclass
from typing import Any

from postrain.config import Config, as_overrides
from postrain.guard import symptoms
from postrain.guard.causes import Alarm, likely_cause
from postrain.guard.symptoms import History

_HEALTHY_BELOW = 0.5  # of an alarm's severity


@dataclass(frozen=True)
class Finding:
    """The diagnosis of one alarm. As text, it is what the console shows."""

    kind: str
    step: int
    evidence: str
    cause: str
    overrides: dict[str, Any]  # empty if nothing is left to try
    healthy_version: int  # the last adapter from before the symptoms began

    def __str__(self) -> str:
        lines = [f"Guard: {self.kind.replace('_', ' ')} at step {self.step}.", self.evidence]
        lines += [f"Likely cause: {self.cause}", *[f"Try: {as_overrides(self.overrides)}"] * bool(self.overrides)]
        return "\n  ".join(lines)


def _severity(line: Any, kind: str) -> float:
    return line.get(f"guard/{kind}", 0.0)


def last_healthy_version(history: History, kind: str, window: int) -> int:
    """Returns the newest adapter version whose samples, and the next steps', were free of this kind of collapse."""
    for line in reversed(history):
        if _severity(line, kind) < _HEALTHY_BELOW:
            sampled_in = min(line["step"] - line.get("staleness", 0), line.get("cohort/step", line["step"]))
            return max(0, int(sampled_in) - window)
    return 0


def _already_raised(earlier: History, kind: str) -> bool:
    """Returns whether this alarm was raised before, and the run has not been healthy since."""
    for line in reversed(earlier):
        if not _HEALTHY_BELOW <= (severity := _severity(line, kind)) < 1:
            return severity >= 1
    return False


def examine(history: History, config: Config, repeat: bool = False) -> tuple[dict[str, float], list[Finding]]:
    """Looks for a collapse in the metrics so far, which have a line for each step.

    Returns the severities to log with the last line, and a finding for each new alarm, or with `repeat` for each alarm.
    """
    found = symptoms.detect_symptoms(history, config.guard.window, config.is_sft)
    step = int(history[-1]["step"])
    findings = []
    for kind, symptom in found.items():
        if symptom.severity >= 1 and (repeat or not _already_raised(history[:-1], kind)):
            before_symptoms = step - symptom.steps - 1 - config.rollout.staleness_bound
            healthy = max(0, min(last_healthy_version(history[:-1], kind, config.guard.window), before_symptoms))
            suspects = [line for line in history if healthy < line["step"] <= max(healthy + 1, step - 1)]
            cause, overrides = likely_cause(Alarm(kind, symptom, history, suspects, config))
            findings.append(Finding(kind, step, symptom.evidence, cause, overrides, healthy))
    return {f"guard/{kind}": symptom.severity for kind, symptom in found.items()}, findings
