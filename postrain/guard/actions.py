"""Acts on what the guard finds, and knows which checkpoints a rollback could need."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from postrain.config import Config, as_overrides, value_of
from postrain.errors import PostrainError
from postrain.guard.diagnosis import Finding, examine, last_healthy_version
from postrain.guard.symptoms import KINDS
from postrain.monitor.console import say
from postrain.store.events import Event, read_events, write_events
from postrain.store.run_folder import RunFolder

_POSTPONED = "postponed"


class GuardStop(PostrainError):
    """The run ends, and its engines are sound."""


def has_open_alarm(config: Config, events: list[Event], step: int) -> bool:
    """Whether a run that is saved at `step` has a postponed alarm, or a stop that a resume must not pass over."""
    if not events or events[-1].step != step or events[-1].action not in ("stop", _POSTPONED):
        return False
    guard = config.guard
    if events[-1].action == _POSTPONED or (step >= config.run.steps and guard.action != "warn"):
        return True
    rollbacks = sum(event.rolled_back_to is not None for event in events)
    return guard.action == "rollback" and bool(events[-1].overrides) and rollbacks < guard.tries


class Guard:
    """Watches one attempt at a run. After each step the loop calls `observe`, and then `act` with what that found.

    What it warns of, stops for or rolls back goes into the run folder's guard.json, so that a resume knows of it.
    """

    def __init__(self, config: Config, folder: RunFolder, step: int) -> None:
        self.config = config
        self.folder = folder
        self._start = step
        self.history = [line for line in folder.read_metrics() if line["step"] > 0]
        self.events = read_events(folder.events)
        # Warnings about steps that will run again would be given twice.
        self.events = [event for event in self.events if event.rolled_back_to is not None or event.step <= step]
        if folder.events.exists():
            write_events(folder.events, self.events)

    def observe(self, step: int, metrics: dict[str, float]) -> list[Finding]:
        """Returns the alarms that a step raises, and adds each symptom's severity to its `metrics`."""
        repeat = step == self._start + 1  # the user may have resumed with another guard.action
        severities, findings = examine([*self.history, {"step": step, **metrics}], self.config, repeat)
        metrics |= severities
        self.history.append({"step": step, **metrics})
        return findings

    def _standing_findings(self) -> list[Finding]:
        """Returns all alarms of the last step in the history, also those that were raised before."""
        return examine(self.history, self.config, repeat=True)[1]

    def postpone(self, findings: list[Finding]) -> None:
        """Records the alarms of a step after which the run ends for another reason, for its resume to act on."""
        for finding in findings:
            say(str(finding))
            self._record(Event(**asdict(finding), action="warn" if self.config.guard.action == "warn" else _POSTPONED))

    def resume(self) -> Event | None:
        """Acts on an alarm that is open, before the weights that it is about have to sample."""
        if not has_open_alarm(self.config, self.events, self._start):
            return None
        self.events = [event for event in self.events if event.action != _POSTPONED]
        write_events(self.folder.events, self.events)
        return self.act(self._standing_findings())

    @property
    def _rollbacks(self) -> list[int]:
        return [event.rolled_back_to for event in self.events if event.rolled_back_to is not None]

    def _checkpoint_at(self, version: int, *coming: int) -> int:
        """Returns the step of the newest checkpoint up to `version`, but none before the last rollback's, or 0."""
        steps = [*self.folder.checkpoints(), *coming]
        return max([0, *self._rollbacks[-1:], *(step for step in steps if step <= version)])

    def obsolete_checkpoints(self, coming: int) -> list[Path]:
        """Returns the checkpoints beyond checkpoint.keep once step `coming` is saved, unless a rollback needs them.

        It may need, for each kind of collapse, the last one before any sign of it and the next, if that is healthy.
        """
        steps = [*self.folder.checkpoints(), coming]
        healthy = [last_healthy_version(self.history, kind, self.config.guard.window) for kind in KINDS]
        later = [step for step in steps if step > max(healthy)]
        spared = {*(self._checkpoint_at(version, coming) for version in healthy), *later[:1]}
        return [self.folder.checkpoint(step) for step in steps[: -self.config.checkpoint.keep] if step not in spared]

    def act(self, findings: list[Finding]) -> Event | None:
        """Warns, stops, or takes the run folder back and returns the event, for the next attempt."""
        guard = self.config.guard
        for finding in findings:
            say(str(finding))
        curable = [finding for finding in findings if finding.overrides]
        if findings and guard.action == "stop":
            self._stop((curable or findings)[0], "guard.action=stop")
        if curable and guard.action == "rollback":
            return self._roll_back(curable[0])
        for finding in findings:
            self._record(Event(**asdict(finding), action="warn"))
        recent = self.history[-guard.tries - 1 :]
        if len(recent) > guard.tries and all(line["not_finite"] for line in recent):
            reason = f"the last {len(recent)} updates were not finite, more than guard.tries={guard.tries}"
            self._stop(self._standing_findings()[0], reason)
        if curable:
            say("  A resume with that change keeps the updates so far. guard.action=rollback undoes them first.")
        return None

    def _stop(self, finding: Finding, reason: str) -> NoReturn:
        self._record(Event(**asdict(finding), action="stop"))
        cause = f"Likely cause: {finding.cause}"
        raise GuardStop(f"The guard stopped the run, as {reason}.\n{cause}\n{self._way_on(finding)}")

    def _way_on(self, finding: Finding) -> str:
        """Says how to resume a run that is saved as it was when the guard stopped it."""
        if not finding.overrides:
            return "No setting cures that. To go on all the same, resume with guard.action=warn"
        settings: dict[str, Any] = {"guard.action": "rollback"}
        if len(self._rollbacks) >= self.config.guard.tries:
            settings["guard.tries"] = len(self._rollbacks) + 1
        return (
            f"A rollback would return to before the signs, and set {as_overrides(finding.overrides)}\n"
            f"For that, resume with {as_overrides(settings)}"
        )

    def _roll_back(self, finding: Finding) -> Event:
        guard = self.config.guard
        if len(self._rollbacks) >= guard.tries:
            self._stop(finding, f"guard.tries={guard.tries} rollbacks did not help")
        # A slow collapse may turn out to have begun before the checkpoint that retention spared for it.
        spared = self._checkpoint_at(last_healthy_version(self.history, finding.kind, guard.window))
        target = self._checkpoint_at(finding.healthy_version)
        if not target and finding.healthy_version >= self.config.checkpoint.every > 0:
            target = min([spared, *self.folder.checkpoints()])
        self.folder.archive(len(self._rollbacks) + 1)
        replaced = {key: value_of(self.config, key) for key in finding.overrides}
        # In this order, a kill in between cannot leave a collapsed checkpoint that counts as rolled back.
        self.folder.abandon_checkpoints(len(self._rollbacks) + 1, after=target)
        return self._record(Event(**asdict(finding), action="rollback", rolled_back_to=target, replaced=replaced))

    def _record(self, event: Event) -> Event:
        self.events.append(event)
        write_events(self.folder.events, self.events)
        return event
