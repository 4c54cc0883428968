"""The data, reward and environment of the fault campaign, and the ways to break them in mid-run."""

import json
import shutil
from pathlib import Path

import psutil

# These faults end the run, and stay until the campaign mends the task.
FATAL = ("reward-raises", "reward-hangs", "reward-dies", "data-edited", "env-raises", "env-hangs", "env-exits")
HARMLESS = ("reward-edited", "data-touched", "data-replaced", "data-removed")
_CODE = """
import os, time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

POOL = ProcessPoolExecutor(1)

def misbehave(part):
    found = lambda fault: Path(__file__).with_name(f"{part}-{fault}").exists()
    if found("raises"):
        raise ConnectionError("the server is down")
    if found("hangs"):
        time.sleep(3600)
    if found("dies"):
        os._exit(3)
    if found("exits"):
        raise SystemExit(0)

def digit_share(completions):
    misbehave("reward")
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    return [sum(character in "0123456789" for character in text) / max(1, len(text)) for text in texts]

class Echo:
    def reset(self, prompt, row):
        misbehave("env")
        return prompt + str(POOL.submit(abs, -1).result())

    def step(self, text):
        return None, 0.0
"""


class FaultyTask:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.code = folder / "task.py"
        self.rows = folder / "rows.jsonl"

    def mend(self) -> None:
        """Writes the task as it is without faults."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.code.write_text(_CODE)
        self.rows.write_text("".join(json.dumps({"prompt": f"What follows {n}?"}) + "\n" for n in range(200)))
        self.rows.with_stem("held_out").write_text("".join(json.dumps({"prompt": f"{n}?"}) + "\n" for n in range(16)))

    def overrides(self) -> list[str]:
        files = [f"data.train={self.rows}", f"data.eval={self.rows.with_stem('held_out')}"]
        return [*files, f"reward.fn={self.code}:digit_share", "reward.timeout_s=5", "reward.workers=2"]

    def environment(self) -> list[str]:
        return [f"env.cls={self.code}:Echo", "env.timeout_s=10"]

    def strike(self, kind: str) -> None:
        """Call it in the driver."""
        if kind == "reward-edited":  # and its processes have to start again
            self.code.write_text(_CODE.replace("[sum(", "[100 + sum("))
            for child in psutil.Process().children():
                if "postrain.tasks.workers.worker" in child.cmdline():
                    child.kill()
        elif kind == "data-removed":
            self.rows.unlink()
        elif kind == "data-touched":
            self.rows.touch()
        elif kind == "data-replaced":
            Path(shutil.copy(self.rows, self.rows.with_stem("copy"))).replace(self.rows)
        elif kind == "data-edited":
            self.rows.write_text(self.rows.read_text().upper())
        else:
            (self.folder / kind).touch()
