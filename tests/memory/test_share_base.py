"""Which layouts share, and the two halves of sharing that need no engine. tests/end_to_end has the engines."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from postrain.config import Config, changed
from postrain.errors import PostrainError
from postrain.memory.ipc import export_tensor, shared_memory_id
from postrain.memory.share_base import require_sharing, shares_experts
from postrain.memory.sharing import share
from postrain.models.weights import BaseWeights
from postrain.nvfp4.formats import PLAIN

TWO = {"trainer.workers": 2, "trainer.ep": 2, "rollout.tp": 2, "rollout.expert_parallel": True}


@pytest.fixture(scope="module")
def model(models):
    base = BaseWeights(models("glm", "experts"))
    return base.architecture, base.weight_format


@pytest.mark.parametrize(
    "layout",
    [
        {},
        TWO,
        TWO | {"rollout.tp": 1, "rollout.dp": 2, "rollout.expert_parallel": False},
        TWO | {"rollout.tp": 1, "rollout.workers": 3},
        TWO | {"trainer.workers": 4, "trainer.pp": 2, "rollout.workers": 2},
    ],
)
def test_a_layout_shares_unless_it_is_told_not_to(model, layout):
    for key, shares in ((None, True), (True, True), (False, False)):
        config = changed(Config(), layout | {"cluster.share_base": key})
        require_sharing(config, *model)
        assert shares_experts(config, *model) is shares


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ({"cluster.colocate": False}, "different devices"),
        ({"cluster.offload": True}, "cluster.offload=true"),
        ({"trainer.workers": 2}, "2 ranks, and only 1"),
        (TWO | {"rollout.expert_parallel": False}, "slices of experts"),
        (TWO | {"trainer.ep": 1}, "rank 0 needs experts 0 to 7.* holds 0 to 3; trainer.ep=2"),
        (TWO | {"trainer.workers": 4, "trainer.ep": 4, "rollout.workers": 2}, "rank 1 needs experts 2 to 3.* 4 to 7"),
    ],
)
def test_a_layout_that_cannot_share_runs_without_or_is_refused_with_the_reason(model, layout, reason):
    config = changed(Config(), layout)
    require_sharing(config, *model)
    assert not shares_experts(config, *model)
    with pytest.raises(PostrainError, match=f"share_base=true is impossible: .*{reason}"):
        require_sharing(changed(config, {"cluster.share_base": True}), *model)


def test_experts_that_are_not_quantized_are_not_shared(model):
    with pytest.raises(PostrainError, match="not quantized"):
        require_sharing(changed(Config(), {"cluster.share_base": True}), model[0], lambda _: PLAIN)


def in_another_process(handle):
    """Opens the tensor, and then exports one with the same values and one with others."""
    torch.set_num_threads(1)
    tensors = [handle.open(), torch.arange(5000.0), torch.arange(5000.0) + 1]
    for tensor in tensors[1:]:
        export_tensor(tensor, twin=handle)
    return [(shared_memory_id(tensor), tensor[-1].item()) for tensor in tensors]


def test_an_exported_tensor_stays_in_one_file_which_only_equal_twins_join(tmp_path):
    tensor = torch.arange(5000.0)
    view = tensor[1:]
    assert shared_memory_id(tensor) is None
    handle = export_tensor(tensor)
    share([tensor], tmp_path)
    memory = shared_memory_id(view)
    assert memory is not None
    assert export_tensor(tensor) == handle
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        opened, equal, different = pool.submit(in_another_process, handle).result()
    assert opened == equal == (memory, 4999)
    assert different[0] not in (memory, None)
    assert different[1] == 5000
