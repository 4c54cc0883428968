"""Fills in the page. The template escapes all text; only the charts, which hold none of the user's, are markup."""

from pathlib import Path

import jinja2

from postrain.config import as_overrides
from postrain.monitor.console import printable
from postrain.report import charts
from postrain.report.arms import read_arms
from postrain.support.files import staged


def write_report(folder: Path) -> Path:
    """Writes `report.html` into the folder of a run or a sweep, and returns the page's path.

    The page needs no other file. It shows each run's curves, gradient shares, guard events, memory against the plan,
    and best and worst samples.

        write_report(Path("runs/sweep"))

    Raises:
        PostrainError: The folder holds no run, or one of its logs is damaged.
    """
    arms = read_arms(folder)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("postrain.report", ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"printable": printable, "overrides": as_overrides}
    page = environment.get_template("page.html").render(title=folder.name, arms=arms, charts=charts)
    with staged(folder / "report.html") as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")
    return folder / "report.html"
