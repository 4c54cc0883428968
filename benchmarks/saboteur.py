"""`postrain.run` with faults: `python -m benchmarks.saboteur PLAN OVERRIDE ...`.

It only watches the driver's calls for the right moment. The faults are real signals, and a disk that is really full.
"""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

# For each phase: the calls that begin its first and its second half, and about how many seconds a half takes.
PHASES = {
    "sampling": (("generate",), ("generate",), 0.2),
    "training": (("train_step",), ("train_step",), 0.3),
    "sync": (("adapter_shard", "post_adapter"), ("load_adapter", "receive_adapter"), 0.005),
    "saving": (("begin_save",), ("begin_save",), 0.03),
}
KINDS = ("kill-driver", "kill-trainer", "kill-rollout", "freeze-trainer", "freeze-rollout", "fill-disk")
SIGTERM = "sigterm"
FILLER = "filler"
_MOST_ROOM_LEFT = 400_000  # bytes, so that a save fails at any of its files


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


class Saboteur:
    def __init__(self, plan: Path) -> None:
        self.plan, self.faults, self.struck = plan, read_plan(plan), set[int]()
        self.loop: Any = None

    def after_call(self, method: str, args: tuple[Any, ...]) -> None:
        if not self.faults or self.loop is None:
            return
        fault, loop = self.faults[0], self.loop
        *halves, seconds = PHASES[fault.phase]
        step = loop.progress.step + (fault.phase in ("sampling", "training"))
        for_a_save = (method, len(args)) == ("adapter_shard", 1) or (method == "begin_save" and len(args) > 1)
        if step < fault.step or method not in halves[fault.chance >= 0.5] or for_a_save:
            return
        side = loop.engines.trainers if fault.kind.endswith("trainer") else loop.engines.samplers
        victim = side[int(fault.chance * 1000) % len(side)].place.pid
        if fault.kind.endswith(("trainer", "rollout")) and victim in self.struck:
            return
        no_trainer = any(actor.place.pid in self.struck for actor in loop.engines.trainers)
        if fault.kind == SIGTERM and (no_trainer or (loop.folder.path.parent / FILLER).exists()):
            return  # nothing could be saved
        for _ in range(2000 * (fault.phase == "saving")):  # until the writing has begun
            if any(loop.folder.path.glob(f"checkpoints/*step_{step:06d}*")):
                break
            time.sleep(0.001)
        time.sleep(2 * fault.chance % 1 * seconds)
        print(f"Fault: {fault.kind} in {fault.phase}, step {step}", flush=True)
        self.faults.pop(0)
        write_plan(self.plan, self.faults)
        self.strike(fault, victim)

    def strike(self, fault: Fault, victim: int) -> None:
        if fault.kind == "kill-driver":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault.kind == SIGTERM:  # to every process, as a scheduler does
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
        elif fault.kind == "fill-disk":
            disk = self.loop.folder.path.parent
            room = int(fault.chance * _MOST_ROOM_LEFT) if fault.phase == "saving" else 0
            with suppress(OSError), (disk / FILLER).open("ab") as filler:
                filler.write(bytes(max(0, shutil.disk_usage(disk).free - room)))
        else:
            self.struck.add(victim)
            os.kill(victim, signal.SIGKILL if fault.kind.startswith("kill") else signal.SIGSTOP)


def main() -> None:
    from postrain import run
    from postrain.cluster import engines
    from postrain.loop import Loop

    saboteur, start, train = Saboteur(Path(sys.argv.pop(1))), engines.start, Loop.train

    def watched_start(actors: Any, method: str, *args: Any) -> Any:
        calls = start(actors, method, *args)
        saboteur.after_call(method, args)
        return calls

    def watched_train(loop: Loop) -> Any:
        saboteur.loop = loop
        return train(loop)

    engines.start, Loop.train = watched_start, watched_train
    run.main()


if __name__ == "__main__":
    main()
