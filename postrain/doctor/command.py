"""Runs all of a run's opening checks, and reports each on the doctor's page."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from postrain.config import ChecksConfig, Config
from postrain.doctor import machine
from postrain.doctor.page import Page
from postrain.errors import PostrainError
from postrain.orchestrator.checks.stages import Stage
from postrain.support.redaction import HIDDEN, redacted


def _shown(override: str) -> str:
    """Hides the value if it is, or holds, a setting such as `api_key`."""
    key = override.partition("=")[0]
    names = dict.fromkeys(re.findall(r"(\w+)\s*[=:]", override), "value")
    return override if redacted(names) == names else f"{key}={HIDDEN}"


def _check(config: Config, folder: Path, page: Page) -> None:
    # Imported here, so that a broken installation is reported on the page too.
    import torch

    from postrain.doctor.findings import finding
    from postrain.orchestrator.job import Job
    from postrain.orchestrator.startup import launched
    from postrain.store.run_folder import RunFolder

    page.passed(Stage.LIBRARIES, f"PyTorch for CUDA {torch.version.cuda}, and Ray")
    if config.cluster.device == "cpu" and machine.gpu_count():
        page.skipped(Stage.GPUS, "cluster.device=cpu leaves them out")
    else:
        page.passed(Stage.GPUS, machine.usable_gpus())
    job = Job(replace(config, checks=ChecksConfig()))
    job.folder = RunFolder(folder)
    model = job.config.model
    page.passed(Stage.JOB, f"{model.path}, {job.model.architecture.layers} layers in {model.dtype}")
    with launched(job, lambda stage, found: page.passed(stage, finding(job, stage, found))):
        pass
    page.passed(Stage.SHUTDOWN, "the engines have been stopped")


def _log_of(error: BaseException, logs: Path) -> Path | None:
    """Finds the log of the process that the error names, or after an interruption the one last written to."""
    written = [log for log in sorted(logs.glob("*.log")) if log.stat().st_size]
    if isinstance(error, KeyboardInterrupt):
        return max(written, key=lambda log: log.stat().st_mtime, default=None)
    return next((log for log in written if str(log) in str(error) or f"{log.stem} " in str(error)), None)


def examine(config: Config, arguments: Sequence[str]) -> None:
    """Prints and saves the page, and raises if a check fails. `arguments` are the user's, to show on the page."""
    folder = Path(config.run.dir).expanduser().absolute() / "doctor"  # leaves a run's own logs and audit alone
    page = Page(folder)
    for log in folder.glob("logs/*.log"):  # an earlier doctor's
        log.unlink()
    page.add_row("Command", shlex.join(["python", "-m", "postrain", "doctor", *map(_shown, arguments)]))
    for label, text in machine.describe(folder):
        page.add_row(label, text)
    page.add()
    try:
        _check(config, folder, page)
    except (Exception, KeyboardInterrupt) as error:
        stage = page.failed(error, _log_of(error, folder / "logs"))
        if isinstance(error, KeyboardInterrupt):
            raise
        raise PostrainError(f"A check failed: {stage.value}.") from None
    page.add(f"\nAll checks passed. This page is saved as {page.path}")
