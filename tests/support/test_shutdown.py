"""A command ends, and leaves no process, whatever an environment has started."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

DRIVER = """
import contextlib, os, subprocess, sys, threading, time
from concurrent.futures import ProcessPoolExecutor
from postrain.support import shutdown
from postrain.monitor.console import reported, say

ending, pool = sys.argv[1], ProcessPoolExecutor(1)
shutdown._EXIT_S = 1 if ending == "hangs" else 3600

def main():
    ray = contextlib.nullcontext()
    if ending == "on ray":
        from postrain.cluster.start import connected
        ray = connected(None, 1)
    with reported(), ray:
        print(pool.submit(os.getpid).result(), subprocess.getoutput("sleep 600 >/dev/null 2>&1 & echo $!"), flush=True)
        sys.stdin.readline()
        if ending == "hangs":
            pool.submit(time.sleep, 600)
        say("Done.")
        sys.exit(75)

shutdown.run_and_leave(main)
"""


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("ending", ["on ray", "hangs", "unread", "killed"])
def test_a_command_ends_with_its_status_and_takes_its_processes_along(ending):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    driver = subprocess.Popen([sys.executable, "-c", DRIVER, ending], **pipes)
    started = [psutil.Process(int(pid)) for pid in driver.stdout.readline().split()]
    try:
        if ending == "unread":  # as when a signal has ended the `tee`
            driver.stdout.close()
        if ending == "killed":
            time.sleep(5)  # the janitor looks for new processes every second
            driver.kill()
        driver.stdin.close()
        assert driver.wait(120) == (-signal.SIGKILL if ending == "killed" else 75)
        give_up = time.monotonic() + 60 * (ending == "killed")
        while any(map(is_alive, started)) and time.monotonic() < give_up:
            time.sleep(0.1)
        assert [is_alive(process) for process in started] == [False, False]
    finally:
        driver.kill()
        driver.stdout.close()
        for process in filter(is_alive, started):
            process.kill()


def test_a_child_that_the_shell_has_started_is_left_alone():
    program = "from postrain.support.shutdown import run_and_leave; run_and_leave(lambda: None)"
    script = f'{{ read -r _; echo alive; }} <&0 & exec "{sys.executable}" -c "{program}"'
    with subprocess.Popen(["bash", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        assert shell.wait(120) == 0
        os.write(shell.stdin.fileno(), b"\n")
        assert shell.stdout.read() == b"alive\n"
