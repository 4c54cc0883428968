"""Ends a command without leaving a process behind, whatever the user's rewards and environments have started."""

import atexit
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable

from postrain import signals

MARK = "POSTRAIN_COMMAND"  # in the environment of every program that a command starts
_EXIT_S = 20  # for Python to join the user's threads and pools


def run_and_leave(command: Callable[[], None]) -> None:
    """Runs a program's `main`. The processes that it starts end with it, even if it is killed."""
    os.environ[MARK] = secrets.token_hex(8)
    with signals.shielding():
        janitor = subprocess.Popen(
            [sys.executable, "-m", "postrain.support.janitor", "descendants", str(os.getpid()), MARK],
            stdin=subprocess.PIPE,
        )
    status = 1

    def give_up() -> None:
        dismiss(janitor)
        os._exit(status)

    atexit.register(dismiss, janitor)  # as the first, so after the user's own
    try:
        command()
        status = 0
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else int(end.code is not None)
        raise
    finally:
        timer = threading.Timer(_EXIT_S, give_up)
        timer.daemon = True
        timer.start()


def dismiss(janitor: subprocess.Popen[bytes]) -> None:
    """Has a janitor clean up, and waits for that. Closing its input would not do: a forked child keeps it open."""
    if janitor.poll() is None:
        janitor.communicate(b"\n")
