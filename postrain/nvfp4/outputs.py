"""The outputs of fused siblings, which are separate tensors for one product's columns."""

from collections.abc import Sequence

from torch import Tensor


def add_columns(outs: Sequence[Tensor], product: Tensor) -> None:
    """Adds to each of `outs`, which lie side by side, its columns of `product`."""
    for out, part in zip(outs, product.split([out.shape[1] for out in outs], 1), strict=True):
        out.add_(part)
