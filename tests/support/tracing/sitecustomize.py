"""Appends each line of postrain to the file POSTRAIN_TEST_LINES as it first runs, since actors end by being killed."""

import os
import sys
from contextlib import suppress
from pathlib import Path

monitoring = sys.monitoring
TOOL = monitoring.COVERAGE_ID
PACKAGE = str(Path(__file__).parents[3] / "postrain") + os.sep


def _on_start(code, _offset):
    if code.co_filename.startswith(PACKAGE):
        monitoring.set_local_events(TOOL, code, monitoring.events.LINE)
    return monitoring.DISABLE


def _on_line(code, line):
    with suppress(OSError), Path(LINES).open("a") as file:  # a test may have filled the disk
        file.write(f"{line} {code.co_filename}\n")
    return monitoring.DISABLE


if LINES := os.environ.get("POSTRAIN_TEST_LINES"):
    monitoring.use_tool_id(TOOL, "postrain")
    monitoring.register_callback(TOOL, monitoring.events.PY_START, _on_start)
    monitoring.register_callback(TOOL, monitoring.events.LINE, _on_line)
    monitoring.set_events(TOOL, monitoring.events.PY_START)
