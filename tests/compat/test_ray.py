"""What postrain.compat.ray assumes of Ray, and why it is needed. Whatever would leave loopback is replaced first."""

import json
import os
import signal
import subprocess
import sys
from contextlib import nullcontext, suppress

import psutil
import pytest
import ray
from ray._common.usage import usage_lib
from ray._private import ray_constants, services, utils, worker

from postrain.compat import ray as compat
from tests.compat import signatures
from tests.compat.probes import changed_signatures, parameters, source

DRIVER = """
import json, os, psutil, ray
from postrain.cluster.start import connected
from postrain.compat import ray as compat

with connected(None, 1):
    node = ray._private.worker._global_node
    facts = {"unwritten": compat.kv_get("key", 30), "daemons": [name for name, _ in node.live_processes()]}
    compat.kv_put("key", "first")
    compat.kv_put("key", "second")
    facts["written"] = compat.kv_get("key", 30).decode()
    facts["folder"] = os.listdir(compat.node_temp_dir())
    daemons = compat.daemon_pids(node)
    facts["programs"] = [psutil.Process(pid).name() for pid in daemons]
    kill = node._kill_process_type
    node._kill_process_type = lambda name, **how: facts.setdefault("kills", []).append(how) or kill(name, **how)
    ray.shutdown()
    facts["left"] = [pid for pid in daemons if psutil.pid_exists(pid)]
print(json.dumps(facts))
"""
FROZEN_CHILD = """
import os, signal
from postrain.compat.ray import die_with_parent

if child := os.fork():
    os.waitpid(child, os.WUNTRACED)
    print(child, flush=True)
    input()
else:
    die_with_parent()
    os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.fixture(scope="module")
def facts():
    """What a driver has seen of a private Ray."""
    return json.loads(subprocess.check_output([sys.executable, "-c", DRIVER], timeout=240))


def test_rays_functions_have_the_parameters_that_are_assumed():
    assert not changed_signatures(signatures.RAY)
    settings = "node_ip_address temp_dir no_monitor include_log_monitor dashboard_agent_listen_port gcs_server_port"
    assert {*settings.split(), "gcs_address"} <= set(parameters("ray._private.parameter:RayParams").split())


def test_the_key_value_store_gives_the_last_value_or_none(facts):
    assert facts["unwritten"] is None
    assert facts["written"] == "second"
    assert "timeout" not in parameters("ray.experimental.internal_kv:_internal_kv_get")


def test_a_nodes_temporary_folder_is_the_one_that_holds_its_session(facts):
    assert "session_latest" in facts["folder"]


def test_a_private_ray_keeps_only_the_daemons_that_a_run_needs(facts):
    assert set(facts["daemons"]) - {"reaper"} == {"gcs_server", "raylet"}
    assert {"gcs_server", "raylet"} <= set(facts["programs"])


def test_shutdown_kills_the_daemons_where_ray_would_wait_for_them(facts):
    assert "allow_graceful=True" in source("ray:shutdown")
    assert {how["allow_graceful"] for how in facts["kills"]} == {False}
    assert not facts["left"]


def test_a_containers_quota_counts_without_a_warning(monkeypatch):
    warnings = []
    monkeypatch.setattr(utils, "_get_docker_cpus", lambda: os.cpu_count() + 1)
    monkeypatch.setattr(utils.logger, "warning", warnings.append)
    assert compat.usable_cpus() == os.cpu_count() + 1
    assert not warnings


def test_a_frozen_process_dies_with_its_parent():
    with subprocess.Popen(
        [sys.executable, "-c", FROZEN_CHILD], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        try:
            parent.communicate(b"\n", timeout=20)  # the output ends only when the child, which shares it, has too
        finally:
            with suppress(psutil.NoSuchProcess):
                child.kill()


@pytest.mark.parametrize("patched", [False, True])
def test_init_takes_over_sigterm_unless_it_is_kept_from_that(patched):
    before = signal.getsignal(signal.SIGTERM)
    try:
        with compat.keeping_sigterm_handler() if patched else nullcontext(), pytest.raises(RuntimeError, match="typo"):
            ray.init("local", typo=True)  # refused after the handler is installed, and before anything starts
        assert (signal.getsignal(signal.SIGTERM) is before) == patched
    finally:
        signal.signal(signal.SIGTERM, before)


def test_ray_looks_for_its_address_from_outside_unless_it_is_kept_to_loopback(monkeypatch):
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda _address: "from outside")
    monkeypatch.setattr(worker, "_global_node", None)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # too late
    assert ray.util.get_node_ip_address() == "from outside"
    compat.set_loopback_only(True)
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    compat.set_loopback_only(False)
    assert ray.util.get_node_ip_address() == "from outside"


def test_ray_asks_about_the_cloud_unless_its_home_describes_a_cluster(tmp_path, monkeypatch):
    monkeypatch.setattr("socket.socket", None)  # so that nothing is sent if Ray comes to ask in another way
    queries = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: queries.append("asked"))
    assert "~/ray_bootstrap_config.yaml" in source("ray.dashboard.modules.usage_stats.usage_stats_head")
    usage_lib.get_cluster_config_to_report(str(tmp_path / "ray_bootstrap_config.yaml"))
    assert queries == ["asked"]
    compat.prevent_cloud_queries(tmp_path)
    usage_lib.get_cluster_config_to_report(str(tmp_path / "ray_bootstrap_config.yaml"))
    assert queries == ["asked"]


def test_a_head_starts_its_api_server_whatever_its_settings():
    unconditional = "\n        self.start_api_server(\n"
    assert unconditional in source("ray._private.node:Node.start_head_processes")
