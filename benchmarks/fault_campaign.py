"""Injects seeded faults into smoke runs at EP 2, each of which must end exactly as an undisturbed run does.

    python -m benchmarks.fault_campaign [--seed 0] [--dir KEEP] [KEY=VALUE ...]

The runs write to a small file system in a mount namespace of the campaign's own, which `unshare` makes.
"""

import argparse
import ctypes
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import batched, product
from pathlib import Path

import psutil

from benchmarks.faulty_task import FATAL, HARMLESS, FaultyTask
from benchmarks.harness import NO_CHECKS
from benchmarks.saboteur import FILLER, FINISHED, KINDS, PHASES, SIGNALS, SUSPEND, Fault, read_plan, write_plan
from postrain.store.checkpoints import read_manifest
from postrain.store.run_folder import RunFolder
from postrain.support.tensor_files import verify_tensors

_SMOKE = "+experiment=smoke cluster.device=cpu trainer.workers=2 trainer.ep=2 cluster.silence_s=8 checkpoint.every=2"
_PER_RUN = 14
_START_S = 1800
_EXIT_S = 15
_STATUSES = {"kill-driver": -9, "fill-disk": 1, **SIGNALS, **dict.fromkeys(FATAL, 1)}  # of the faults that end a run
_INSIDE = "POSTRAIN_OWN_MOUNTS"
_SET_CHILD_SUBREAPER = 36
_ADAPTER = "adapter/adapter_model.safetensors"


def drawn(rng: random.Random) -> list[tuple[str, str]]:
    """Each fault of the machine twice in each phase, a SIGTERM in each phase, and every other kind in one."""
    faults = list(product((*KINDS, *KINDS, "sigterm"), PHASES))
    others = [kind for kind in (*SIGNALS, SUSPEND, *FATAL, *HARMLESS) if kind != "sigterm"]
    faults += [(kind, rng.choice(list(PHASES))) for kind in others]
    return rng.sample(faults, len(faults))


def scheduled(pairs: tuple[tuple[str, str], ...], step: int, rng: random.Random) -> list[Fault]:
    """A fault in each step after `step`, so that one often comes before the last has been noticed."""
    faults = []
    for kind, phase in pairs:
        step += 1 + (phase == "saving" and step % 2 == 0)
        faults.append(Fault(kind, phase, step, rng.random()))
    return faults


def survivors() -> list[str]:
    """Orphans become this process's children. Any that outstay their driver are listed, and ended."""
    _, alive = psutil.wait_procs(psutil.Process().children(recursive=True), _EXIT_S)
    names = [" ".join(process.cmdline())[:80] for process in alive]
    for process in alive:
        process.kill()
    return names


def lines_of(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def check_usable(run: RunFolder) -> None:
    """What a driver leaves behind, however it ended."""
    steps = [line["step"] for line in lines_of(run.metrics)]
    assert steps == sorted(set(steps)), f"the metrics have the steps {steps}"
    for path in run.checkpoints().values():
        read_manifest(path)
    if run.checkpoints():
        verify_tensors(run.path / _ADAPTER)


def steps_lost(run: RunFolder, cause: str, struck: list[str], output: str) -> int:
    """How many steps an early end has left unsaved. While the trainer lives and the disk has room, that is none."""
    shown = [int(step) for step in re.findall(r"^step +(\d+)/.* left", output, re.MULTILINE)]
    if not any(kind.endswith("trainer") for kind in struck) and "fill-disk" not in struck:
        assert len(shown) == len(set(shown)), f"a step ran twice in\n{output}"
    finished = int(match[1]) if (match := re.search(rf"{FINISHED} (\d+)", output)) else max(shown[-1:], default=0)
    lost = max(0, finished - max(run.checkpoints(), default=0))
    if cause not in ("kill-driver", "fill-disk"):
        assert not lost, f"step {finished} is not saved after\n{output}"
        last_words = re.sub(f"{FINISHED}.*\n", "", output)
        assert not (cause and finished) or last_words.endswith(f"run.dir={run.path} resumes the run.\n"), output
    return lost


def outcome(run: RunFolder) -> dict[str, object]:
    untimed = [
        {key: value for key, value in line.items() if not key.startswith(("time/", "tokens_per_s/"))}
        for line in lines_of(run.metrics)
    ]
    samples = [path.read_bytes() for path in run.sample_files().values()]
    drafts = [path.name for path in run.path.rglob(".*") if path.name != ".lock"]
    progress = [[line.get(key) for key in ("step", "updates", "reward/failed", "eval/failed")] for line in untimed]
    adapter = (run.path / _ADAPTER).read_bytes()
    return {"adapter": adapter, "metrics": untimed, "samples": samples, "drafts": drafts, "progress": progress}


def play(
    run: RunFolder, task: FaultyTask, faults: list[Fault], overrides: list[str], log: Path
) -> Iterator[tuple[str, int]]:
    """Mends the cause and starts the run again whenever it ends early. Yields each cause, and the steps it cost."""
    write_plan(plan := log.with_suffix(".json"), faults)
    command = [sys.executable, "-m", "benchmarks.saboteur", plan, task.folder, *overrides, f"run.dir={run.path}"]
    for _ in range(len(faults) + 1):
        task.mend()
        before = len(read_plan(plan))
        with log.open("a") as file:
            offset = file.tell()
            status = subprocess.run(command, stdout=file, stderr=file, timeout=_START_S).returncode
        output = log.read_bytes()[offset:].decode()
        struck = [fault.kind for fault in faults[len(faults) - before : len(faults) - len(read_plan(plan))]]
        (run.path.parent / FILLER).unlink(missing_ok=True)
        assert not (left := survivors()), f"these outlived the driver: {left}"
        assert "Traceback" not in output, output
        check_usable(run)
        assert ("fill-disk" in struck) == ("No space left" in output), output
        cause = next((kind for kind in struck if kind in _STATUSES), "")
        assert status == _STATUSES.get(cause, 0), f"status {status} after\n{output}"
        lost = steps_lost(run, cause, struck, output)
        if not cause:
            assert not read_plan(plan), "the run ended before its last fault"
            return
        yield cause, lost
    raise AssertionError("the run did not end")


def show_table(pairs: list[tuple[str, str]], losses: dict[str, list[int]]) -> None:
    tally = Counter(pairs)
    print(" " * 16 + "".join(f"{phase:>10}" for phase in PHASES) + "  outcome")
    for kind in (*KINDS, *SIGNALS, SUSPEND, *FATAL, *HARMLESS):
        if any(tally[kind, phase] for phase in PHASES):
            end = f"status {_STATUSES[kind]}, steps unsaved: {max(losses[kind])}" if kind in losses else "goes on"
            print(f"{kind:<16}" + "".join(f"{tally[kind, phase]:>10}" for phase in PHASES) + f"  {end}")


def campaign(arguments: argparse.Namespace, root: Path) -> None:
    rng = random.Random(arguments.seed)
    first = max(RunFolder(arguments.start).checkpoints()) if arguments.start else 0
    pairs = [tuple(fault.split(":")) for fault in arguments.faults.split(",")] if arguments.faults else drawn(rng)
    in_episodes = tuple(pair for pair in pairs if pair[0].startswith("env-"))
    others = [pair for pair in pairs if pair not in in_episodes]
    plans = [scheduled(batch, first, rng) for batch in batched(others, _PER_RUN)]
    episodes_plan = scheduled(in_episodes, first, rng)
    steps = max(fault.step for plan in (*plans, episodes_plan) for fault in plan) + 4  # a fault may have to wait
    task = FaultyTask(root / "task")
    overrides = [*_SMOKE.split(), *NO_CHECKS, *task.overrides(), *arguments.overrides, f"run.steps={steps}"]
    losses = defaultdict[str, list[int]](list)
    (disk := root / "disk").mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "none", disk], check=True)

    def run(name: str, faults: list[Fault], *settings: str) -> dict[str, object]:
        folder = RunFolder(disk / name)
        began = time.monotonic()
        if arguments.start:
            shutil.copytree(arguments.start, folder.path)
        try:
            for cause, lost in play(folder, task, faults, [*overrides, *settings], root / f"{name}.log"):
                losses[cause].append(lost)
        finally:
            shutil.move(folder.path, root)
        print(f"{name}: {len(faults)} faults in {steps} steps, {time.monotonic() - began:.0f} s", flush=True)
        return outcome(RunFolder(root / name))

    try:
        wanted = run("undisturbed", [], "cluster.sync=object_store")
        for number, plan in enumerate(plans):
            got = run(f"run_{number}", plan, f"cluster.sync={('collective', 'object_store')[number % 2]}")
            assert not (wrong := [key for key in wanted if got[key] != wanted[key]]), f"run_{number} differs in {wrong}"
        if episodes_plan:  # timing decides an environment's batches, and so the last bits
            got = run("episodes", episodes_plan, *task.environment())
            assert got["progress"] == wanted["progress"], "the run with an environment has other steps or failures"
    finally:
        subprocess.run(["umount", "--lazy", disk])
    show_table(pairs, losses)
    print(f"After {len(pairs)} faults, every run has ended as the undisturbed one did.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dir", type=Path, help="a new folder that keeps the runs and their output")
    parser.add_argument("--faults", help="KIND:PHASE,... in place of the drawn ones")
    parser.add_argument("--start", type=Path, help="a run folder from which every run resumes")
    arguments = parser.parse_args()
    if not os.environ.get(_INSIDE):
        unshare = ["unshare", "--map-root-user", "--mount", sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        os.execvpe("unshare", unshare, os.environ | {_INSIDE: "1"})
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # a run that inherits nohup's setting would go on
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TMPDIR"] = scratch  # a killed driver leaves its temporary files
        campaign(arguments, (arguments.dir or Path(scratch)).absolute())


if __name__ == "__main__":
    main()
