"""What postrain.compat.gloo assumes of PyTorch, and why it is needed."""

import os
from pathlib import Path

import torch
import torch.distributed as dist

from postrain.compat.gloo import one_thread_for_lone_groups
from tests.compat.probes import isolated


def preload():
    """The imports above are all that is needed."""


def waiting_threads():
    return sum(name.read_text() == "gloo_tcp_loop\n" for name in Path("/proc/self/task").glob("*/comm"))


def use_new_groups(count):
    for group in [dist.new_group([0]) for _ in range(count)]:
        received = torch.zeros(3)
        dist.all_to_all_single(received, torch.arange(3.0), group=group)
        assert received.tolist() == [0, 1, 2]


@isolated
def test_groups_of_one_rank_share_a_thread_and_would_each_have_their_own():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with one_thread_for_lone_groups():
        use_new_groups(8)
    shared = waiting_threads()
    use_new_groups(8)
    assert shared <= 2 < waiting_threads()
