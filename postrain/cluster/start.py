"""Connects a run to Ray: to a private one that it starts on loopback, or to the cluster at `cluster.address`.

Launch scripts start such a cluster with `python -m postrain.cluster.start head|worker HEAD:PORT`, which calls
`postrain.cluster.node.run_node`.
"""

import logging
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from postrain.cluster.cleanup import cleaned_up, node_folder
from postrain.cluster.network import LOOPBACK, actor_environment, is_on_loopback
from postrain.cluster.node import run_node
from postrain.compat.ray import keeping_sigterm_handler, prevent_cloud_queries, set_loopback_only, start_local_node
from postrain.errors import PostrainError, first_line
from postrain.signals import shielding
from postrain.support.env_vars import temporary_env

_TOKEN = secrets.token_hex(32)  # Ray reads one once per process, however often it is started


@contextmanager
def connected(address: str | None, processes: int) -> Iterator[dict[str, str]]:
    """Makes this process a Ray driver for the block, and yields the environment variables that its actors must set.

    With an `address` it joins that cluster. Without one it starts a private Ray with room for `processes` actors, of
    which nothing is left after the block.
    """
    on_loopback = is_on_loopback(address)
    environment = actor_environment(on_loopback)
    with temporary_env(environment), ExitStack() as stack:
        set_loopback_only(on_loopback)
        quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
        try:
            # A scheduler signals all of a job's processes, and the trainer must live to save.
            with shielding(), keeping_sigterm_handler():
                if address is None:
                    environment["HOME"] = str(Path.home())  # the daemons get another, which actors would inherit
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
    """Runs a one-node Ray on loopback. Its daemons have the node's folder as their home, so the user's is untouched."""
    with node_folder() as home:
        prevent_cloud_queries(Path(home))
        token = Path(home) / ".ray" / "auth_token"  # this run's own keeps the machine's other users out
        token.parent.mkdir(0o700)
        token.touch(0o600)
        token.write_text(_TOKEN)
        with temporary_env({"HOME": home}):
            node = start_local_node(LOOPBACK, home, **settings)
        with cleaned_up(node, home):
            try:
                yield
            finally:
                ray.shutdown()


if __name__ == "__main__":
    run_node(*sys.argv[1:])
