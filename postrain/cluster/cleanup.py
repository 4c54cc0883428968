"""Gives a Ray node a temporary folder, and sees to it that neither the folder nor the node outlives this process."""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from postrain.compat.ray import Node, daemon_pids, kill_daemons, skip_graceful_shutdown
from postrain.errors import PostrainError
from postrain.support.env_vars import temporary_env
from postrain.support.shutdown import dismiss

_LONGEST_TMPDIR = 28  # a Unix socket's path has at most 107 bytes, and Ray's need the rest
_SHORT_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


@contextmanager
def node_folder() -> Iterator[str]:
    """Yields a new folder under TMPDIR for a node's sockets, logs and spilled objects, and removes it afterwards."""
    with (
        _short_tmpdir() as parent,
        tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True) as folder,
    ):
        yield folder


@contextmanager
def cleaned_up(node: Node, folder: str) -> Iterator[None]:
    """Ends the node's processes and removes its `node_folder` after the block, even if this process is killed."""
    skip_graceful_shutdown(node)
    daemons = [psutil.Process(pid) for pid in daemon_pids(node)]
    pids = [str(child.pid) for daemon in daemons for child in daemon.children(recursive=True)]
    parent = str(Path(folder).parent)
    link = "" if parent == tempfile.gettempdir() else parent
    command = [sys.executable, "-m", "postrain.support.janitor", "node", str(os.getpid()), folder, link, *pids]
    janitor = subprocess.Popen(command, stdin=subprocess.PIPE)
    try:
        yield
    finally:
        kill_daemons(node)
        dismiss(janitor)


@contextmanager
def _short_tmpdir() -> Iterator[str]:
    """Yields a path to TMPDIR under which Unix sockets fit, and gives it to the processes started in the block.

    For a long TMPDIR that is a link, so that logs and spilled objects stay on the disk that was meant for them.
    """
    folder = tempfile.gettempdir()
    if len(os.fsencode(folder)) <= _LONGEST_TMPDIR:
        yield folder
        return
    link = _short_link(folder)
    try:
        with temporary_env({"TMPDIR": str(link)}):
            yield str(link)
    finally:
        link.unlink(missing_ok=True)


def _short_link(folder: str) -> Path:
    for parent in _SHORT_FOLDERS:
        link = Path(parent, f"postrain-{secrets.token_hex(4)}")
        with suppress(OSError):
            link.symlink_to(folder)
            return link
    raise PostrainError(
        f"TMPDIR={folder} is too long for Unix sockets, and a link to it cannot be made in "
        f"{' or '.join(_SHORT_FOLDERS)}. Set TMPDIR to a path of at most {_LONGEST_TMPDIR} characters."
    )
