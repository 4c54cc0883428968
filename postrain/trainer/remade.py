"""Keeps the routed experts' inputs out of memory until the backward pass on a CPU, which makes them again.

There is one for each of a token's experts, so they are a third of a layer's activations. Each is one pass to make.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


def remade(tensor: Tensor, make: Callable[[], Tensor]) -> saved_tensors_hooks:
    """Returns a context in which operations do not save `tensor`. Their backward pass gets it from `make`."""
    identity = id(tensor)  # the graph keeps the hooks, which must not keep the tensor
    return saved_tensors_hooks(
        lambda saved: make if id(saved) == identity else saved.detach(),
        lambda kept: kept() if kept is make else kept,
    )


class RemadeDispatch:
    """Has a layer's experts gather their rows again from the layer's input, by hooks. All must be on this rank."""

    def __init__(self, moe: Any) -> None:
        self._dispatcher = moe.token_dispatcher
        self._tokens: Tensor | None = None
        moe.register_forward_pre_hook(self._remember_tokens)
        moe.experts.register_forward_pre_hook(self._add_way_to_gather, with_kwargs=True)

    def _remember_tokens(self, _moe: Any, args: tuple[Tensor, ...]) -> None:
        self._tokens = args[0].detach().flatten(0, -2)

    def _add_way_to_gather(self, _experts: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        tokens = self._tokens
        order = self._dispatcher.reversed_local_input_permutation_mapping
        assert tokens is not None
        self._tokens = None
        return args, kwargs | {"gather": lambda: tokens.index_select(0, order)}
