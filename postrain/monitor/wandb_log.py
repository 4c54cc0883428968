"""Copies a run's metrics to Weights & Biases, from a thread of its own, so that no fault there can stop training."""

import os
import queue
import threading
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from postrain.config import Config
from postrain.errors import first_line
from postrain.monitor.console import say
from postrain.store.run_folder import RunFolder
from postrain.support.files import read_text, staged
from postrain.support.redaction import redacted

_COLUMNS = ["prompt", "completion", "reward", "advantage", "finish_reason"]
_TABLE_ROWS = 64
_BACKLOG = 10_000
_CLOSE_SECONDS = 60.0


class WandbLog:
    """Sends one run's metrics and sample tables to wandb, if `wandb.project` is set.

    Logging only puts an entry into a queue. Entries are dropped once wandb has failed, or while it is far behind.
    """

    def __init__(self, config: Config, folder: RunFolder, group: str | None) -> None:
        self._entries: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, args=(config, folder, group), daemon=True)
        if config.wandb.project:
            self._thread.start()

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if self._thread.is_alive() and self._entries.qsize() < _BACKLOG:
            self._entries.put({"step": step, **values})

    def log_samples(self, step: int, records: Sequence[Mapping[str, Any]]) -> None:
        rows = [[str(record["prompt"]), *(record[key] for key in _COLUMNS[1:])] for record in records[:_TABLE_ROWS]]
        self.log(step, {"samples": rows})

    def close(self) -> None:
        """Waits up to a minute for the queued entries to be sent."""
        if self._thread.is_alive():
            self._entries.put(None)
            self._thread.join(_CLOSE_SECONDS)

    def _work(self, config: Config, folder: RunFolder, group: str | None) -> None:
        try:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            import wandb

            with _open_run(wandb, config, folder, group) as run:
                run.define_metric("*", step_metric="step")  # wandb's own counter cannot go back after a rollback
                while entry := self._entries.get():
                    if "samples" in entry:
                        entry["samples"] = wandb.Table(columns=list(_COLUMNS), data=entry["samples"])
                    run.log(entry)
        except Exception as error:
            say(f"Logging to wandb has stopped, and training goes on: {first_line(error)}")


def _open_run(wandb: Any, config: Config, folder: RunFolder, group: str | None) -> Any:
    """Opens the wandb run whose id the run's folder keeps, so that a resume logs to the same one."""
    if not (identity := folder.wandb / "id").exists():
        with staged(identity) as draft:
            draft.write_text(uuid.uuid4().hex)
    mode = os.environ.get("WANDB_MODE") or ("online" if wandb.login(prompt=False, verify=False) else "offline")
    if mode == "offline":
        say(f"wandb is offline. To upload later: wandb sync {folder.wandb}/offline-run-*")
    return wandb.init(
        project=config.wandb.project,
        entity=config.wandb.entity,
        id=read_text(identity).strip(),
        resume="allow",
        name=folder.path.name if group else f"{config.run.name}/{folder.path.name}",
        group=group,
        config=redacted(asdict(config)),
        allow_val_change=True,
        dir=folder.path,
        mode=mode,
        reinit="create_new",
        # Its metadata would hold the command line and the git remote, either of which may have a token in it.
        settings=wandb.Settings(
            silent=True, console="off", finish_timeout=_CLOSE_SECONDS / 2, x_disable_meta=True, disable_git=True
        ),
    )
