"""Fills in the page. The template escapes all text; only the charts, which hold none of the user's, are markup."""

import base64
import hashlib
from collections.abc import Collection
from pathlib import Path

import jinja2

from postrain.config import as_overrides
from postrain.errors import PostrainError
from postrain.monitor.console import printable
from postrain.report import charts
from postrain.report.arms import read_arms
from postrain.report.samples import as_text
from postrain.support.files import read_text, staged


def write_report(folder: Path, steps: Collection[int] = ()) -> Path:
    """Writes `report.html` into the folder of a run or a sweep, and returns the page's path.

    The page needs no other file. It shows each run's curves, gradient shares, guard events, memory against the plan,
    and samples: all those of `steps`, or else some from all over the run.

        write_report(Path("runs/sweep"))

    Raises:
        PostrainError: The folder holds no run, or one of its logs is damaged.
    """
    arms = read_arms(folder, steps)
    if absent := set(steps) - {sample.step for arm in arms for sample in arm.selection.samples}:
        raise PostrainError(f"{folder} has no samples of step {min(absent)}.")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("postrain.report", ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"printable": printable, "overrides": as_overrides, "as_text": as_text}
    script = read_text(Path(__file__).with_name("filter.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()  # the page may run this script alone
    page = environment.get_template("page.html").render(
        title=folder.name, arms=arms, charts=charts, script=script, script_digest=digest
    )
    with staged(folder / "report.html") as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")
    return folder / "report.html"
