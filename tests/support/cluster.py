"""A Ray cluster on loopback, of the nodes that launch/slurm.sh starts."""

import json
import os
import random
import secrets
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

from postrain.cluster.network import LOOPBACK


def unused_port():
    """Below the ports that Ray's workers take, and those that the system gives to connections."""
    for port in random.SystemRandom().sample(range(6400, 10000), 100):
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port
    raise AssertionError("no port is free")


@contextmanager
def ray_cluster(environments):
    """Starts a node in each environment. Yields the head's address, and the variables that a driver needs."""
    address = f"{LOOPBACK}:{unused_port()}"
    shared = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    shared["RES_OPTIONS"] = "attempts:0"  # PyTorch's TCP rendezvous would ask DNS for the name of 127.0.0.1
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as running:
        for number, environment in enumerate(environments):
            role = "worker" if number else "head"
            start = [sys.executable, "-m", "postrain.cluster.start", role, address]
            node = running.enter_context(subprocess.Popen(start, env=os.environ | environment | shared, **pipes))
            assert node.stdout.readline().startswith(f"Ray's {role} runs")
            node.terminate()  # as a scheduler does, while the trainer has still to save
        yield address, shared


def write_parities(path):
    """Questions whose answer is 0 or 1, in the columns of the GPU recipes' dataset."""
    rows = [{"prompt": f"What is {number} mod 2?", "solution": str(number % 2)} for number in range(10)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
