"""Starts Ray: a private one on loopback for the length of a run, a connection to a cluster, or a cluster's node.

`python -m postrain.cluster.start head|worker HEAD:PORT` runs a node until its input is closed.
"""

import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.parameter import RayParams

from postrain.errors import PostrainError, first_line
from postrain.signals import STOPS, shielding
from postrain.support.shutdown import dismiss

LOOPBACK = "127.0.0.1"
_TOKEN = secrets.token_hex(32)  # Ray reads one once per process, however often it is started
_LONGEST_TMPDIR = 28  # a Unix socket's path has at most 107 bytes, and Ray's need the rest
_SHORT_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
_NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_QUIET = {"RAY_IGNORE_UNHANDLED_ERRORS": "1"}  # when one rank fails, the errors of its peers are never fetched
_ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray finds its own address by connecting to a public one
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def actor_environment(on_loopback: bool) -> dict[str, str]:
    return _NO_TELEMETRY | _QUIET | (_ON_LOOPBACK if on_loopback else {})


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for key in values:
            os.environ.pop(key)
        os.environ.update(before)


def prepare_home(home: Path) -> None:
    """Ray's daemons ask cloud metadata services about the machine, unless their home folder describes a cluster."""
    (home / "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")


def _is_on_loopback(address: str | None) -> bool:
    return address is None or address.startswith(("127.", "localhost:"))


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
        with _environment({"TMPDIR": str(link)}):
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


@contextmanager
def connected(address: str | None, processes: int) -> Iterator[dict[str, str]]:
    """Yields the environment variables that actors must set."""
    on_loopback = _is_on_loopback(address)
    environment = actor_environment(on_loopback)
    with _environment(environment), ExitStack() as stack:
        # Ray has read the variable for this when it was imported, before the config was known.
        ray_constants.ENABLE_RAY_CLUSTER = not on_loopback
        quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
        try:
            # A scheduler signals all of a job's processes, and the trainer must live to save.
            with shielding(), patch("ray._private.utils.set_sigterm_handler"):
                if address is None:
                    environment["HOME"] = str(Path.home())
                    stack.enter_context(_private_ray(num_cpus=processes, **quiet))
                else:
                    ray.init(address, **quiet)
                    stack.callback(ray.shutdown)
        except (OSError, ValueError, RuntimeError) as error:
            what = f"join cluster.address={address}" if address else "start Ray"
            raise PostrainError(f"Could not {what}: {first_line(error)}") from None
        yield environment


@contextmanager
def _ray_folder() -> Iterator[str]:
    with (
        _short_tmpdir() as parent,
        tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True) as folder,
    ):
        yield folder


@contextmanager
def _private_ray(**settings: Any) -> Iterator[None]:
    with _ray_folder() as home:
        prepare_home(Path(home))
        token = Path(home) / ".ray" / "auth_token"  # this run's own keeps the machine's other users out
        token.parent.mkdir(0o700)
        token.touch(0o600)
        token.write_text(_TOKEN)
        with _environment({"HOME": home}):
            ray.init("local", _node_ip_address=LOOPBACK, _temp_dir=home, include_dashboard=False, **settings)
        node = ray._private.worker._global_node
        for end_idle_daemon in (node.kill_monitor, node.kill_log_monitor, node.kill_dashboard):  # 150 MB in all
            end_idle_daemon(check_alive=False)
        with _cleaned_up(node, home):
            try:
                yield
            finally:
                ray.shutdown()


@contextmanager
def _cleaned_up(node: Node, folder: str) -> Iterator[None]:
    """Leaves none of the node's processes or files, even if this process is killed."""
    kill_daemons = node.kill_all_processes  # Ray would wait for each after a SIGTERM, which they do not see
    node.kill_all_processes = lambda **_: kill_daemons(check_alive=False, allow_graceful=False, wait=True)
    daemons = [psutil.Process(daemon.pid) for _, daemon in node.live_processes()]
    pids = [str(child.pid) for daemon in daemons for child in daemon.children(recursive=True)]
    parent = str(Path(folder).parent)
    link = "" if parent == tempfile.gettempdir() else parent
    command = [sys.executable, "-m", "postrain.support.janitor", "node", str(os.getpid()), folder, link, *pids]
    janitor = subprocess.Popen(command, stdin=subprocess.PIPE)
    try:
        yield
    finally:
        node.kill_all_processes()
        dismiss(janitor)


class _QuietNode(Node):
    def start_api_server(self, **_: Any) -> None:
        """Even without a dashboard, this server would ask cloud metadata services and send a usage report."""


def address_towards(head: str) -> str:
    """This machine's address on its route to HOST:PORT. No packet is sent."""
    host, _, port = head.rpartition(":")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, int(port)))
        return probe.getsockname()[0]


def node_environment(address: str) -> dict[str, str]:
    """Binds gloo and vLLM to the node's address, unless the user has chosen. gloo would resolve the node's own name."""
    found = {"VLLM_HOST_IP": address}
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            found["GLOO_SOCKET_IFNAME"] = interface
    return {key: os.environ.get(key, value) for key, value in found.items()}


def run_node(role: str, head: str) -> None:
    """Unlike one of `ray start`, this node outlives a scheduler's SIGTERM, so that a trainer on it can save."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    host, _, port = head.rpartition(":")
    address = host if role == "head" else address_towards(head)
    ray_constants.ENABLE_RAY_CLUSTER = not _is_on_loopback(head)
    os.environ.update(node_environment(address) | actor_environment(_is_on_loopback(head)))
    with _ray_folder() as folder:
        settings = RayParams(
            node_ip_address=address,
            temp_dir=folder,
            no_monitor=True,
            include_log_monitor=False,
            dashboard_agent_listen_port=0,
            **({"gcs_server_port": int(port)} if role == "head" else {"gcs_address": head}),
        )
        node = _QuietNode(settings, head=role == "head", shutdown_at_exit=False)
        with _cleaned_up(node, folder):
            print(f"Ray's {role} runs on {socket.gethostname()}, at {address}.", flush=True)
            sys.stdin.read()


if __name__ == "__main__":
    run_node(*sys.argv[1:])
