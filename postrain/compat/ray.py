"""All that postrain takes from Ray's private API, and its patches of Ray.

Ray's defaults suit a long-lived cluster in a cloud. A run of postrain may instead have to stay on loopback, outlive a
scheduler's SIGTERM for long enough to save, and leave no process behind.
"""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants, utils, worker
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.experimental import internal_kv

from postrain.compat.patching import patched

_KV_NAMESPACE = b"postrain"


def usable_cpus() -> int:
    """Returns the number of CPUs by Ray's count, which respects a container's quota, without its warning about that."""
    return utils.get_num_cpus(override_docker_cpu_warning=True)


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends. An actor's parent is its node's raylet.

    Ray's own watch on the raylet is a thread, which would not end a frozen process or free its GPU.
    """
    utils.set_kill_on_parent_death_linux()


def node_temp_dir() -> str:
    """Returns the temporary folder of the Ray node on which this process runs."""
    return ray.get_runtime_context().get_temp_dir()


def kv_put(key: str, value: str) -> None:
    """Writes to the head's key-value store, which any thread of any process can reach without an actor's help."""
    internal_kv._internal_kv_put(key, value, namespace=_KV_NAMESPACE)


def kv_get(key: str, timeout: float) -> bytes | None:
    """Returns what `kv_put` last wrote, or None. Ray's own function for this takes no timeout."""
    return internal_kv.internal_kv_get_gcs_client().internal_kv_get(key.encode(), _KV_NAMESPACE, timeout)


def set_loopback_only(loopback_only: bool) -> None:
    """Says whether this process's address is 127.0.0.1. Otherwise Ray finds it by connecting to a public address.

    Ray has an environment variable for this, but reads it when it is imported, before the config is known.
    """
    ray_constants.ENABLE_RAY_CLUSTER = not loopback_only


def keeping_sigterm_handler() -> AbstractContextManager[None]:
    """Keeps `ray.init` from installing its handler for SIGTERM, which exits at once, in the block."""
    return patched(utils, "set_sigterm_handler", lambda _handler: None)


def prevent_cloud_queries(home: Path) -> None:
    """Describes a cluster in the home folder of Ray's daemons.

    Without this file they ask cloud metadata services about the machine, even with usage statistics off.
    """
    (home / "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")


def start_local_node(address: str, folder: str, **settings: Any) -> Node:
    """Starts a one-node Ray at the IP `address`, with this process as its driver. `settings` go to `ray.init`.

    It does without three daemons that a run does not use, which take 150 MB and a second to start.
    """
    with (
        patched(Node, "start_api_server", _NodeWithoutApiServer.start_api_server),
        patched(Node, "start_monitor", lambda _node: None),
        patched(Node, "start_log_monitor", lambda _node: None),
    ):
        ray.init("local", _node_ip_address=address, _temp_dir=folder, include_dashboard=False, **settings)
    return worker._global_node


class _NodeWithoutApiServer(Node):
    def start_api_server(self, **_: Any) -> None:
        """Starts nothing. Even without a dashboard, this server would ask cloud metadata services and report usage."""


def start_cluster_node(address: str, folder: str, head: str, is_head: bool) -> Node:
    """Starts a node at the IP `address`: the head of a cluster at `head` (HOST:PORT), or a worker that joins it.

    `ray start` is the public way, but its node reports usage and ends at a scheduler's SIGTERM.
    """
    settings = RayParams(
        node_ip_address=address,
        temp_dir=folder,
        no_monitor=True,
        include_log_monitor=False,
        dashboard_agent_listen_port=0,
        **({"gcs_server_port": int(head.rpartition(":")[2])} if is_head else {"gcs_address": head}),
    )
    return _NodeWithoutApiServer(settings, head=is_head, shutdown_at_exit=False)


def daemon_pids(node: Node) -> list[int]:
    """Returns the ids of the node's running daemons. Its agents and workers are their descendants."""
    return [daemon.pid for _, daemon in node.live_processes()]


def skip_graceful_shutdown(node: Node) -> None:
    """Makes `ray.shutdown` kill the node's daemons at once.

    Ray would send each a SIGTERM and wait a second for it, but postrain starts them with that signal blocked.
    """
    node.kill_all_processes = lambda **_: kill_daemons(node)


def kill_daemons(node: Node) -> None:
    """Kills the node's daemons, and returns when they have ended."""
    Node.kill_all_processes(node, check_alive=False, allow_graceful=False, wait=True)
