"""Chooses the addresses that a run's processes use, and keeps their libraries from contacting any other."""

import os
import socket

import psutil

LOOPBACK = "127.0.0.1"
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


def is_on_loopback(head: str | None) -> bool:
    """Returns whether the Ray whose head is at HOST:PORT stays on this machine. None stands for a private one."""
    return head is None or head.startswith(("127.", "localhost:"))


def actor_environment(on_loopback: bool) -> dict[str, str]:
    """Returns the environment variables that every process of a run sets before it imports an engine."""
    return _NO_TELEMETRY | _QUIET | (_ON_LOOPBACK if on_loopback else {})


def address_towards(head: str) -> str:
    """Returns this machine's address on its route to HOST:PORT. No packet is sent."""
    host, _, port = head.rpartition(":")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, int(port)))
        return probe.getsockname()[0]


def node_environment(address: str) -> dict[str, str]:
    """Returns the variables that bind gloo and vLLM to a node's address, but keeps those that the user has set.

    Left alone, gloo would resolve the node's own name, which may give an address that other nodes cannot reach.
    """
    found = {"VLLM_HOST_IP": address}
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            found["GLOO_SOCKET_IFNAME"] = interface
    return {key: os.environ.get(key, value) for key, value in found.items()}
