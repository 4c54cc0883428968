"""The check for FlashInfer's kernels, with a folder and a loopback server in place of its cache and NVIDIA's server."""

import json
import socket
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import pytest

from postrain.errors import PostrainError
from postrain.models import read_architecture
from postrain.models.attention.grouped_query import GroupedQueryAttention
from postrain.sampler.downloads import check_kernel_downloads
from tests.support import glm_5_2

H100 = (9, 0)
B200 = (10, 0)
KERNELS = ("decode.cubin", "prefill.cubin")


@pytest.fixture
def glm(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(glm_5_2.CONFIG))
    return read_architecture(tmp_path)


@pytest.fixture(autouse=True)
def node(tmp_path, monkeypatch):
    """A node that has no kernels, and whose connections to the repository are refused."""
    monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("FLASHINFER_NO_DOWNLOAD", "VLLM_HAS_FLASHINFER_CUBIN"):
        monkeypatch.delenv(name, raising=False)
    from flashinfer.jit import cubin_loader

    use_repository = partial(monkeypatch.setattr, cubin_loader, "FLASHINFER_CUBINS_REPOSITORY")
    monkeypatch.setattr(cubin_loader, "FLASHINFER_CUBIN_DIR", tmp_path / "cache")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        use_repository(f"http://user:secret@127.0.0.1:{deaf.getsockname()[1]}")
        yield SimpleNamespace(cache=tmp_path / "cache", use_repository=use_repository)


@pytest.fixture
def served(node, tmp_path):
    """The folder that the repository serves."""
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        node.use_repository(f"http://127.0.0.1:{server.server_port}")
        yield tmp_path / "served"
        server.shutdown()


def put_kernels(root, present=KERNELS):
    from flashinfer.artifacts import ArtifactPath

    folder = root / ArtifactPath.TRTLLM_GEN_FMHA
    folder.mkdir(parents=True)
    (folder / "checksums.txt").write_text("".join(f"{'0' * 64}  {name}\n" for name in KERNELS))
    for name in present:
        (folder / name).touch()


def test_an_offline_b200_without_the_kernels_is_told_how_to_get_them(glm, node):
    with pytest.raises(PostrainError, match=r"cannot download them.*python -m flashinfer download-kernels") as caught:
        check_kernel_downloads(glm, B200)
    assert str(node.cache) in str(caught.value)
    assert "secret" not in str(caught.value)


def test_a_node_that_has_the_kernels_needs_no_network(glm, node):
    put_kernels(node.cache)
    assert check_kernel_downloads(glm, B200) is None


def test_an_offline_node_with_some_of_the_kernels_is_only_warned(glm, node):
    put_kernels(node.cache, KERNELS[:1])
    assert "Only some are in" in check_kernel_downloads(glm, B200)


def test_a_node_that_can_download_is_only_warned(glm, served):
    put_kernels(served)
    assert "will download" in check_kernel_downloads(glm, B200)


def test_the_repository_may_be_a_folder(glm, node, tmp_path):
    node.use_repository(str(tmp_path / "mirror"))
    with pytest.raises(PostrainError, match="cannot download"):
        check_kernel_downloads(glm, B200)
    put_kernels(tmp_path / "mirror")
    assert "will download" in check_kernel_downloads(glm, B200)


def test_a_server_that_answers_but_lacks_the_kernels_is_no_help(glm, served):
    with pytest.raises(PostrainError, match="status 404"):
        check_kernel_downloads(glm, B200)


def test_a_server_is_no_help_where_downloads_are_forbidden(glm, served, monkeypatch):
    put_kernels(served)
    monkeypatch.setenv("FLASHINFER_NO_DOWNLOAD", "1")
    with pytest.raises(PostrainError, match="FLASHINFER_NO_DOWNLOAD is set"):
        check_kernel_downloads(glm, B200)


def test_the_users_word_that_the_kernels_are_there_is_taken(glm, monkeypatch):
    monkeypatch.setenv("VLLM_HAS_FLASHINFER_CUBIN", "1")
    assert check_kernel_downloads(glm, B200) is None


def test_an_h100_needs_none(glm):
    assert check_kernel_downloads(glm, H100) is None


def test_a_latent_of_another_width_needs_none(glm):
    assert check_kernel_downloads(replace(glm, attention=replace(glm.attention, kv_rank=32)), B200) is None


def test_grouped_query_attention_needs_them_only_if_vllm_believes_that_it_has_them(glm, monkeypatch):
    grouped = replace(glm, attention=GroupedQueryAttention(heads=32, kv_heads=4, head_dim=128))
    monkeypatch.setattr("vllm.utils.flashinfer.has_flashinfer_cubin", lambda: False)
    assert check_kernel_downloads(grouped, B200) is None
    monkeypatch.setattr("vllm.utils.flashinfer.has_flashinfer_cubin", lambda: True)
    with pytest.raises(PostrainError):
        check_kernel_downloads(grouped, B200)
