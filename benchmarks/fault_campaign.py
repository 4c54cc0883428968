"""Injects seeded faults into smoke runs at EP 2, each of which must end exactly as an undisturbed run does.

    python -m benchmarks.fault_campaign [--seed 0] [--dir KEEP] [KEY=VALUE ...]

The runs write to a small file system in a mount namespace of the campaign's own, which `unshare` makes.
"""

import argparse
import ctypes
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import batched, product
from pathlib import Path

import psutil

from benchmarks.harness import NO_CHECKS
from benchmarks.saboteur import FILLER, KINDS, PHASES, SIGTERM, Fault, read_plan, write_plan
from postrain.signals import REQUEUE_STATUS
from postrain.tensor_files import verify_tensors
from postrain.tracking.checkpoints import read_manifest
from postrain.tracking.run_folder import RunFolder

_SMOKE = "+experiment=smoke cluster.device=cpu trainer.workers=2 trainer.ep=2 cluster.silence_s=8 checkpoint.every=2"
_FAULTS, _PER_RUN, _START_S, _EXIT_S = 52, 14, 1800, 15
_INSIDE, _SET_CHILD_SUBREAPER = "POSTRAIN_OWN_MOUNTS", 36
_ADAPTER = "adapter/adapter_model.safetensors"


def drawn(rng: random.Random) -> list[tuple[str, str]]:
    """Each kind in each phase at least twice, and a SIGTERM in each phase."""
    pairs = list(product(KINDS, PHASES))
    faults = pairs * 2 + rng.sample(pairs, _FAULTS - 2 * len(pairs)) + [(SIGTERM, phase) for phase in PHASES]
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


def check_usable(run: RunFolder, status: int) -> None:
    """What a driver leaves behind, however it ended."""
    steps = [line["step"] for line in lines_of(run.metrics)]
    assert steps == sorted(set(steps)), f"the metrics have the steps {steps}"
    for path in run.checkpoints().values():
        read_manifest(path)
    if run.checkpoints():
        verify_tensors(run.path / _ADAPTER)
    if status == REQUEUE_STATUS:
        assert max(run.checkpoints()) == steps[-1], "the last step was not saved"


def outcome(run: RunFolder) -> dict[str, object]:
    untimed = [
        {key: value for key, value in line.items() if not key.startswith(("time/", "tokens_per_s/"))}
        for line in lines_of(run.metrics)
    ]
    samples = [path.read_bytes() for path in run.sample_files().values()]
    drafts = [path.name for path in run.path.rglob(".*") if path.name != ".lock"]
    return {"adapter": (run.path / _ADAPTER).read_bytes(), "metrics": untimed, "samples": samples, "drafts": drafts}


def play(run: RunFolder, faults: list[Fault], overrides: list[str], log: Path) -> None:
    """Starts the run again whenever it ends early, as a scheduler would."""
    write_plan(plan := log.with_suffix(".json"), faults)
    command = [sys.executable, "-m", "benchmarks.saboteur", str(plan), *overrides, f"run.dir={run.path}"]
    for _ in range(len(faults) + 1):
        before = len(read_plan(plan))
        with log.open("a") as file:
            offset = file.tell()
            status = subprocess.run(command, stdout=file, stderr=file, timeout=_START_S).returncode
        output, filler = log.read_bytes()[offset:].decode(), run.path.parent / FILLER
        struck = [fault.kind for fault in faults[len(faults) - before : len(faults) - len(read_plan(plan))]]
        filler.unlink(missing_ok=True)
        assert not (left := survivors()), f"these outlived the driver: {left}"
        assert "Traceback" not in output, output
        check_usable(run, status)
        assert ("fill-disk" in struck) == ("No space left" in output), output
        if status == 0:
            assert not read_plan(plan), "the run ended before its last fault"
            return
        cause = {-9: "kill-driver", REQUEUE_STATUS: SIGTERM, 1: "fill-disk"}.get(status)
        assert cause in struck, f"status {status} after\n{output}"
    raise AssertionError("the run did not end")


def campaign(arguments: argparse.Namespace, root: Path) -> None:
    rng, first = random.Random(arguments.seed), max(RunFolder(arguments.start).checkpoints()) if arguments.start else 0
    pairs = [tuple(fault.split(":")) for fault in arguments.faults.split(",")] if arguments.faults else drawn(rng)
    plans = [scheduled(batch, first, rng) for batch in batched(pairs, _PER_RUN)]
    steps = max(plan[-1].step for plan in plans) + 4  # a fault may have to wait
    overrides = [*_SMOKE.split(), *NO_CHECKS, *arguments.overrides, f"run.steps={steps}"]
    (disk := root / "disk").mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "none", disk], check=True)

    def run(name: str, faults: list[Fault], sync: str) -> dict[str, object]:
        folder, began = RunFolder(disk / name), time.monotonic()
        if arguments.start:
            shutil.copytree(arguments.start, folder.path)
        try:
            play(folder, faults, [*overrides, f"cluster.sync={sync}"], root / f"{name}.log")
        finally:
            shutil.move(folder.path, root)
        print(f"{name}: {len(faults)} faults in {steps} steps, {time.monotonic() - began:.0f} s", flush=True)
        return outcome(RunFolder(root / name))

    try:
        wanted = run("undisturbed", [], "object_store")
        for number, plan in enumerate(plans):
            got = run(f"run_{number}", plan, ("object_store", "collective")[number % 2])
            assert not (wrong := [key for key in wanted if got[key] != wanted[key]]), f"run_{number} differs in {wrong}"
    finally:
        subprocess.run(["umount", "--lazy", disk])
    tally = Counter(pairs)
    print(" " * 16 + "".join(f"{phase:>10}" for phase in PHASES))
    for kind in (*KINDS, SIGTERM):
        print(f"{kind:<16}" + "".join(f"{tally[kind, phase]:>10}" for phase in PHASES))
    print(f"After {len(pairs)} faults, every run has the undisturbed run's adapter, samples and metrics, bit for bit.")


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
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TMPDIR"] = scratch  # a killed driver leaves its temporary files
        campaign(arguments, (arguments.dir or Path(scratch)).absolute())


if __name__ == "__main__":
    main()
