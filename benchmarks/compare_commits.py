"""Says whether two commits train alike: the same adapters, samples and metrics, bit for bit.

    python -m benchmarks.compare_commits OLD [NEW] [--dir KEEP]

Both run in this environment, on the CPU. A commit that `--dir` has a recording of is not run again.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from configparser import ConfigParser
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

_ROOT = Path(__file__).absolute().parents[1]
_TIMED = ("time/", "tokens_per_s/")
_ADAPTER = "adapter/adapter_model.safetensors"


def _git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=_ROOT, check=True, stdout=subprocess.PIPE).stdout


def _declare_entry_points(source: Path) -> None:
    """vLLM finds postrain's CPU platform by an entry point, which must be the commit's and not the installed one."""
    project = tomllib.loads((source / "pyproject.toml").read_text())["project"]
    metadata = source / f"postrain-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: postrain\nVersion: {project['version']}\n")
    entry_points = ConfigParser()
    entry_points.read_dict(project["entry-points"])
    with (metadata / "entry_points.txt").open("w") as file:
        entry_points.write(file)


def extract(revision: str, source: Path) -> None:
    """Puts a commit's package into an empty folder, from which it runs if that is on `PYTHONPATH`."""
    archive = _git("archive", revision, "postrain", "pyproject.toml")
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    _declare_entry_points(source)


def record(revision: str, root: Path) -> Path:
    """Returns the folder with the commit's runs."""
    commit = _git("rev-parse", "--verify", f"{revision}^{{commit}}").decode().strip()
    if (recording := root / commit).exists():
        return recording
    draft = root / f"{commit}.draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as source:
        extract(commit, Path(source))
        script = [sys.executable, "-P", _ROOT / "benchmarks/recorded_runs.py"]
        subprocess.run(script, cwd=draft, env=os.environ | {"PYTHONPATH": source}, stdout=sys.stderr, check=True)
    return draft.rename(recording)


def _contents(run: Path) -> dict[str, Any]:
    """Each tensor, and each field of a sample or of a step's metrics, by its place."""
    found: dict[str, Any] = {
        f"{_ADAPTER}: {name}": tensor.numpy().tobytes() for name, tensor in load_file(run / _ADAPTER).items()
    }
    for path in (run / "metrics.jsonl", *sorted(run.glob("samples/*.jsonl"))):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            for key, value in json.loads(line).items():
                found[f"{path.relative_to(run)}, line {number}: {key}"] = None if key.startswith(_TIMED) else value
    return found


def differences(old: Path, new: Path) -> Iterator[str]:
    """Yields the places at which two runs differ. Of timings, only their presence counts."""
    before = _contents(old)
    after = _contents(new)
    for place in before | after:
        if place not in after:
            yield f"{place} is gone"
        elif place not in before:
            yield f"{place} is new"
        elif before[place] != after[place]:
            yield f"{place} differs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?", default="HEAD")
    parser.add_argument("--dir", type=Path, help="keeps the recordings")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.dir or Path(scratch)).absolute()
        old = record(arguments.old, root)
        new = record(arguments.new, root)
        names = sorted(path.parent.name for path in old.glob("*/metrics.jsonl"))
        found = {name: list(differences(old / name, new / name)) for name in names}
    for name, places in found.items():
        print(f"{name}: " + (f"{len(places)} differences, such as {places[0]}" if places else "the same"))
    sys.exit(any(found.values()))


if __name__ == "__main__":
    main()
