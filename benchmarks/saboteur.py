"""`postrain.run` with faults: `python -m benchmarks.saboteur PLAN TASK OVERRIDE ...`.

It only watches the driver's calls for the right moment. The faults are real: signals, a full disk and changed files.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.faulty_task import FATAL, HARMLESS, FaultyTask
from postrain.cluster.calls import Call, record
from postrain.support.shutdown import run_and_leave

# For each phase: the calls that begin its first and its second half, and about how many seconds a half takes.
PHASES = {
    "sampling": (("generate",), ("generate",), 0.2),
    "training": (("train_step",), ("train_step",), 0.15),
    "sync": (("adapter_shard", "post_adapter"), ("load_adapter", "receive_adapter"), 0.005),
    "saving": (("begin_save",), ("begin_save",), 0.03),
}
KINDS = ("kill-driver", "kill-trainer", "kill-rollout", "freeze-trainer", "freeze-rollout", "fill-disk")
# The exit status that each signal is to give.
SIGNALS = {"sighup": 129, "sigint": 130, "sigquit": 131, "sigterm": 75, "sigusr1": 75, "sigusr2": 75, "sigxcpu": 75}
SUSPEND = "suspend"
FINISHED = "The last update was that of step"
FILLER = "filler"
_SUSPENDED_S = 20  # longer than cluster.silence_s and reward.timeout_s
_REPLY_S = 0.5  # for a reply that an actor sent just before it was stopped


@dataclass(frozen=True)
class Fault:
    kind: str
    phase: str
    step: int  # the earliest
    chance: float  # from 0 to 1, which decides the moment and the rank


def read_plan(path: Path) -> list[Fault]:
    """The faults that are still to come."""
    return [Fault(**fault) for fault in json.loads(path.read_text())]


def write_plan(path: Path, faults: list[Fault]) -> None:
    path.write_text(json.dumps(list(map(asdict, faults))))


def stop_within_call(victim: int, calls: list[Call[Any]]) -> bool:
    """Stops an actor's process, unless its call has already ended, as on a fast machine. Says whether it did."""
    import ray  # not before the run has configured it

    if not (own := [call.reference for call in calls if call.actor.place.pid == victim]):
        return False  # these are another replica's
    os.kill(victim, signal.SIGSTOP)
    if ray.wait(own, timeout=_REPLY_S)[0]:
        os.kill(victim, signal.SIGCONT)
        return False
    return True


class Saboteur:
    def __init__(self, plan: Path, task: FaultyTask) -> None:
        self.plan = plan
        self.task = task
        self.faults = read_plan(plan)
        self.struck: set[int] = set()
        self.ending = False  # further faults then wait for the next start
        self.loop: Any = None
        self.room: int | None = None
        self.missed: Fault | None = None  # it came too late once, and now strikes without a delay

    def after_call(self, method: str, args: tuple[Any, ...], calls: list[Call[Any]]) -> None:
        if self.room is not None:  # the disk stays full
            self.fill_disk()
        if not self.faults or self.loop is None or self.ending:
            return
        fault = self.faults[0]
        loop = self.loop
        *halves, seconds = PHASES[fault.phase]
        step = loop.progress.step + (fault.phase in ("sampling", "training"))
        if (method, len(args)) == ("adapter_shard", 1):  # for a save, which must find the disk full from its start
            due = (fault.kind, fault.phase) == ("fill-disk", "saving")
        else:
            due = method in halves[fault.chance >= 0.5] and (method != "begin_save" or len(args) == 1)
        if step < fault.step or not due:
            return
        engines = loop.services.running.engines
        side = engines.trainers if fault.kind.endswith("trainer") else engines.samplers
        victim = side.actors[int(fault.chance * 1000) % len(side.actors)].place.pid
        if fault.kind.endswith(("trainer", "rollout")) and victim in self.struck:
            return
        if fault.kind in (*SIGNALS, *FATAL) and any(
            actor.place.pid in self.struck for actor in engines.trainers.actors
        ):
            return  # nothing could be saved
        for _ in range(2000 * (method == "begin_save")):  # until the writing has begun
            if any(loop.job.folder.path.glob(f"checkpoints/*step_{step:06d}*")):
                break
            time.sleep(0.001)
        if fault != self.missed:
            time.sleep(2 * fault.chance % 1 * seconds)
        must_interrupt = fault.kind.endswith(("trainer", "rollout")) and fault.phase in ("sampling", "training")
        if must_interrupt and not stop_within_call(victim, calls):
            self.missed = fault
            return
        print(f"Fault: {fault.kind} in {fault.phase}, step {step}", flush=True)
        self.faults.pop(0)
        write_plan(self.plan, self.faults)
        self.ending = fault.kind in (*SIGNALS, *FATAL, "fill-disk")
        self.strike(fault, victim)

    def strike(self, fault: Fault, victim: int) -> None:
        everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
        if fault.kind == "kill-driver":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault.kind in SIGNALS:  # to every process, as a scheduler does
            for process in everyone:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.Signals[fault.kind.upper()])
        elif fault.kind == SUSPEND:
            script = f'kill -STOP "$@"; sleep {_SUSPENDED_S}; kill -CONT "$@"; true'
            subprocess.run(["sh", "-c", script, "sh", *(str(process.pid) for process in everyone)], check=True)
        elif fault.kind in (*FATAL, *HARMLESS):
            self.task.strike(fault.kind)
        elif fault.kind == "fill-disk":
            # A save gets room for a part of its four copies of the adapter, so that it fails at any of its files.
            spec = self.loop.job.model.spec
            self.room = int(fault.chance * 4 * 4 * spec.values(spec.layers)) if fault.phase == "saving" else 0
            self.fill_disk()
        else:
            self.struck.add(victim)
            os.kill(victim, signal.SIGKILL if fault.kind.startswith("kill") else signal.SIGSTOP)

    def fill_disk(self) -> None:
        disk = self.loop.job.folder.path.parent
        with suppress(OSError), (disk / FILLER).open("ab") as filler:
            filler.write(bytes(max(0, shutil.disk_usage(disk).free - self.room)))


def main() -> None:
    from postrain import run
    from postrain.cluster.group import ActorGroup
    from postrain.orchestrator.loop import Loop

    saboteur = Saboteur(Path(sys.argv.pop(1)), FaultyTask(Path(sys.argv.pop(1))))
    start = ActorGroup.start
    run_loop = Loop.run
    one_at_a_time = threading.Lock()  # each replica is called from a thread of its own

    def watched_start(group: Any, call: Any, *ranks: slice) -> Any:
        calls = start(group, call, *ranks)
        method, args, _ = record(call)
        with one_at_a_time:
            saboteur.after_call(method, args, calls)
        return calls

    def watched_run(loop: Loop) -> Any:
        saboteur.loop = loop
        return run_loop(loop)

    ActorGroup.start = watched_start
    Loop.run = watched_run
    try:
        run.main()
    finally:
        if saboteur.loop:
            print(FINISHED, saboteur.loop.progress.step, flush=True)


if __name__ == "__main__":
    run_and_leave(main)
