"""Starts a private Ray on loopback for the length of a run, or joins an existing cluster."""

import logging
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants

from postrain.errors import PostrainError, first_line
from postrain.signals import shielding

LOOPBACK = "127.0.0.1"
_TOKEN = secrets.token_hex(32)  # Ray reads one once per process, however often it is started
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


@contextmanager
def connected(address: str | None, processes: int) -> Iterator[dict[str, str]]:
    """Yields the environment variables that actors must set."""
    on_loopback = address is None or address.startswith((f"{LOOPBACK}:", "localhost:"))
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
def _private_ray(**settings: Any) -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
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
        kill_daemons = node.kill_all_processes  # Ray would wait for each after a SIGTERM, which they do not see
        node.kill_all_processes = lambda **_: kill_daemons(check_alive=False, allow_graceful=False, wait=True)
        daemons = [psutil.Process(daemon.pid) for _, daemon in node.live_processes()]
        pids = [str(child.pid) for daemon in daemons for child in daemon.children(recursive=True)]
        janitor = subprocess.Popen(
            [sys.executable, "-m", "postrain.cluster.janitor", home, *pids], stdin=subprocess.PIPE
        )
        try:
            yield
        finally:
            ray.shutdown()
            janitor.communicate()
