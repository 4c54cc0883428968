"""Starting Ray, without the engines."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from postrain.cluster import cleanup, network, start
from postrain.cluster.host import Host
from postrain.errors import PostrainError

# The actor makes a socket where vLLM does for its ranks, and says what its TMPDIR is.
DRIVER = """
import os, socket, sys, tempfile, uuid
import ray
from postrain.cluster.start import connected

@ray.remote
def listen():
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path := f"{tempfile.gettempdir()}/{uuid.uuid4()}")
    os.unlink(path)
    return tempfile.gettempdir()

with connected(None, 1):
    print(ray.get(listen.remote()), flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_a_long_tmpdir_holds_rays_files_and_its_short_path_goes_with_the_driver(tmp_path, killed):
    (scratch := tmp_path / ("long" * 30)).mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", DRIVER], env=os.environ | {"TMPDIR": scratch}, **pipes) as driver:
        link = Path(driver.stdout.readline().strip())
        assert link.resolve() == scratch
        assert list(scratch.glob("ray*/session_*/sockets/raylet"))
        if killed:
            driver.kill()
    give_up = time.monotonic() + 60 * killed
    while link.is_symlink() and time.monotonic() < give_up:
        time.sleep(0.1)
    assert not link.is_symlink()
    assert not list(scratch.iterdir())


def test_a_long_tmpdir_without_a_place_for_a_link_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / ("long" * 30)))
    monkeypatch.setattr(cleanup, "_SHORT_FOLDERS", (str(tmp_path / "missing"),))
    with pytest.raises(PostrainError, match="Set TMPDIR to a path of at most"), start.connected(None, 1):
        pass


def test_a_node_binds_gloo_and_vllm_to_its_address_unless_the_user_has_chosen(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "VLLM_HOST_IP"):
        monkeypatch.delenv(name, raising=False)
    assert network.node_environment("127.0.0.1") == {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    assert network.node_environment("127.0.0.1")["GLOO_SOCKET_IFNAME"] == "ib0"


def test_nothing_can_take_the_port_of_a_rendezvous_before_its_first_rank_arrives(monkeypatch):
    monkeypatch.setenv("RES_OPTIONS", "attempts:0")  # PyTorch would ask DNS for the name of 127.0.0.1
    url = Host.__new__(Host).serve_rendezvous(start.LOOPBACK)
    with pytest.raises(OSError, match="in use"):
        socket.create_server((start.LOOPBACK, int(url.rpartition(":")[2])))
    store, _, _ = next(dist.rendezvous(url, 0, 1))
    assert store.add("ranks", 1) == 1
