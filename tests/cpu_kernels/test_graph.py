"""A replayed graph gives what its function would, or says that it cannot."""

import pytest
import torch

from postrain.cpu_kernels import rowwise
from postrain.cpu_kernels.graph import Graph, assumed, wanted_rows
from postrain.cpu_kernels.routing import sort_routes
from postrain.nvfp4.cpu import compile_kernels


@pytest.fixture(autouse=True)
def _compiled():
    compile_kernels()  # which reads tensors, and so must not happen while a graph is recorded


def layer(x, weight, log):
    """Has launches, views, copies that look like views, operations in place, and one with two results."""
    normed = rowwise.rms_norm(x * 2 + 1, weight, 1e-6, zero_centered=False)
    gate, up = normed.mul_(3).chunk(2, 1)
    largest, chosen = up.topk(2)
    log[: len(x)] = chosen
    out = rowwise.swiglu(gate, up, largest[:, 0])
    return out.T.reshape(-1).to(torch.bfloat16).index_select(0, chosen.flatten()[torch.arange(4)])


def test_a_replay_follows_the_values_of_its_inputs():
    x = torch.randn(40, 2048)
    weight = torch.randn(2048)
    log = torch.zeros(50, 2, dtype=torch.long)
    graph = Graph.record(lambda: layer(x, weight, log))
    rowwise.rms_norm(torch.ones(1, 1 << 22), torch.ones(1 << 22), 1e-6, False)  # needs other scratch memory
    for _ in range(2):
        x.normal_()
        weight.normal_()
        assert graph.is_valid()
        graph.replay()
        wanted_log = torch.zeros_like(log)
        assert torch.equal(graph.result, layer(x, weight, wanted_log))
        assert torch.equal(log, wanted_log)


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, bool, int])
def test_a_function_that_reads_values_cannot_be_replayed(read):
    x = torch.ones(1)
    graph = Graph.record(lambda: (read(x + 1), assumed(x)))
    assert graph.result[0] == read(x + 1)
    assert graph.obstacle
    assert not graph.is_valid()


@pytest.mark.parametrize("cut", [lambda x, n: x[:n], lambda x, n: x[n], lambda x, n: x.view(n, -1)])
def test_a_view_whose_bound_is_a_tensor_cannot_be_replayed(cut):
    bound = torch.tensor(2)
    assert not Graph.record(lambda: cut(torch.ones(4), bound)).is_valid()


def test_a_replay_refuses_a_result_of_another_shape():
    x = torch.ones(3)
    graph = Graph.record(lambda: x.nonzero())
    x[:2] = 0
    with pytest.raises(RuntimeError, match="were recorded"):
        graph.replay()


def test_a_graph_ends_with_what_it_has_assumed():
    enabled = torch.tensor([1, 0])
    graph = Graph.record(lambda: assumed(enabled))
    assert graph.result == assumed(enabled) == [1, 0]
    assert graph.is_valid()
    enabled[1] = 1
    assert not graph.is_valid()


def test_a_graph_ends_when_a_kernels_tensor_moves():
    weight = torch.ones(16)
    graph = Graph.record(lambda: rowwise.rms_norm(torch.ones(2, 16), weight, 1e-6, False))
    assert graph.is_valid()
    weight.untyped_storage()._swap_data_ptr_(torch.ones(16).untyped_storage())
    assert not graph.is_valid()


@pytest.mark.parametrize("tokens", [0, 1, 37])
def test_routes_are_sorted_by_expert_and_then_by_token(tokens):
    chosen = torch.randint(-1, 6, (tokens, 3), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    weights = torch.rand(tokens, 3)
    routes = sort_routes(chosen, weights, experts=7)
    wanted = sorted(
        (expert, token, k) for token, row in enumerate(chosen.tolist()) for k, expert in enumerate(row) if expert >= 0
    )
    assert routes.bounds.tolist() == [sum(expert < end for expert, _, _ in wanted) for end in range(8)]
    for row, (_, token, k) in enumerate(wanted):
        assert (routes.tokens[row], routes.weights[row], routes.places[token, k]) == (token, weights[token, k], row)
    assert (routes.places[chosen < 0] == -1).all()


def test_a_replay_for_fewer_rows_sends_the_others_to_no_expert():
    chosen = torch.tensor([[1, 0], [2, 1], [0, 2]])
    graph = Graph.record(lambda: sort_routes(chosen, torch.ones(3, 2), 3, wanted_rows()))
    assert graph.result.bounds.tolist() == [0, 2, 4, 6]
    graph.replay(rows=1)
    assert graph.result.bounds.tolist() == [0, 1, 2, 2]
    assert graph.result.places.tolist() == [[1, 0], [-1, -1], [-1, -1]]
    graph.replay()
    assert graph.result.bounds.tolist() == [0, 2, 4, 6]
