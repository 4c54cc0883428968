"""The mixture of experts in a model's MLPs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Experts:
    """The sizes of a model's experts, and how its router chooses `top_k` of the `count` for each token."""

    count: int
    top_k: int
    width: int  # of one routed expert's hidden layer
    layers: frozenset[int]  # the others have a dense MLP
    block: str = "mlp"  # the checkpoint's name for a layer's router and experts together
    router: str = "gate"  # and for the router within that
    shared_width: int = 0  # of the expert that every token takes, if there is one
    shared_name: str = "shared_experts"
    shared_gate: bool = False  # whether that one's output is weighted by a sigmoid of the token
    sigmoid: bool = False  # sigmoid scores, chosen with a bias; otherwise softmax
    renormalize: bool = True  # whether the chosen experts' weights add up to 1
    scale: float = 1.0  # multiplies those weights
    groups: int = 1  # a token's experts all come from its `top_groups` best of these groups
    top_groups: int = 1
