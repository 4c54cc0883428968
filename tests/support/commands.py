"""Runs postrain as its users do."""

import json
import os
import subprocess
import sys

from safetensors.torch import load_file

from postrain.orchestrator.checks.stages import Stage

TIMED = ("time/", "tokens_per_s/")
NO_CHECKS = ("checks.serving=false", "checks.longest_step=false", "checks.audit=false")


def command(module, *arguments, cwd, prefix=(), fails=False, timeout=600, **environment):
    """What `python -m module` printed."""
    result = subprocess.run(
        [*map(str, prefix), sys.executable, "-m", module, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {key: str(value) for key, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert bool(result.returncode) == fails, result.stdout
    assert "Traceback" not in result.stdout, result.stdout
    return result.stdout


def smoke(run, *overrides, options=(), **how):
    arguments = (*options, "+experiment=smoke", "cluster.device=cpu", f"run.dir={run}", *overrides)
    return command("postrain.run", *arguments, cwd=run.parent, **how)


def passing_doctor(folder, *arguments, **how):
    """Runs the doctor in `folder`, and gives the page that it has saved, on which every check must have passed."""
    output = command("postrain", "doctor", *arguments, cwd=folder, timeout=1800, **how)
    (path,) = folder.glob("runs/doctor/*/doctor/page.txt")
    page = path.read_text()
    assert set(page.splitlines()) <= set(output.splitlines())
    assert all(f"\npassed     {stage.value} " in page for stage in Stage), page
    assert page.endswith(f"All checks passed. This page is saved as {path}\n")
    return page


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def untimed_metrics(run):
    return [{k: v for k, v in line.items() if not k.startswith(TIMED)} for line in lines(run / "metrics.jsonl")]


def checkpoint_tensors(run, step):
    files = sorted((run / f"checkpoints/step_{step:06d}").glob("*.safetensors"))
    assert files
    return {name: value for file in files for name, value in load_file(file).items()}
