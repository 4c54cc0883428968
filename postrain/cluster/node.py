"""Runs one node of a Ray cluster under a scheduler. launch/slurm.sh starts one on each machine of its job."""

import os
import signal
import socket
import sys

from postrain.cluster.cleanup import cleaned_up, node_folder
from postrain.cluster.network import actor_environment, address_towards, is_on_loopback, node_environment
from postrain.compat.ray import set_loopback_only, start_cluster_node
from postrain.signals import STOPS


def run_node(role: str, head: str) -> None:
    """Runs the `head` of a cluster at HOST:PORT, or a `worker` that joins it, until this process's input is closed.

    Unlike one of `ray start`, this node outlives a scheduler's SIGTERM, so that a trainer on it can save.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    is_head = role == "head"
    address = head.rpartition(":")[0] if is_head else address_towards(head)
    set_loopback_only(is_on_loopback(head))
    os.environ.update(node_environment(address) | actor_environment(is_on_loopback(head)))
    with node_folder() as folder, cleaned_up(start_cluster_node(address, folder, head, is_head), folder):
        print(f"Ray's {role} runs on {socket.gethostname()}, at {address}.", flush=True)
        sys.stdin.read()
