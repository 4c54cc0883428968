"""What postrain needs to know of a model, independent of the engine that runs it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

from postrain.errors import PostrainError
from postrain.models.attention.base import Attention, Shapes
from postrain.models.experts import Experts
from postrain.models.naming import Naming
from postrain.models.projection import GATED_MLP, Projection

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
FINAL_NORM = "model.norm.weight"


@dataclass(frozen=True)
class Architecture:
    """A decoder-only mixture-of-experts model: its sizes, and the names and shapes of all its weights.

    The engines, the adapter and the memory planner all work from this. Weights have their Hugging Face names, and are
    of two sorts: projections, which may be quantized and adapted, and plain tensors, such as norms and routers.

        architecture = read_architecture(folder)
        architecture.tensors()["model.layers.3.mlp.experts.0.up_proj.weight"]  # (experts.width, hidden)
    """

    model_type: str
    layers: int
    hidden: int
    vocab: int
    max_positions: int
    dense_width: int
    norm_eps: float
    rope_theta: float
    tied_embeddings: bool
    attention: Attention
    experts: Experts
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    zero_centered_norms: bool = False  # whether RMS norms multiply by 1 + weight
    naming: Naming = field(default_factory=Naming)
    refused_targets: dict[str, str] = field(default_factory=dict)  # with the reason
    stored_suffixes: dict[str, str] = field(default_factory=dict)  # other names that checkpoints use, to ours
    vllm_overrides: dict[str, Any] = field(default_factory=dict)  # config entries that vLLM reads differently

    def first_layers(self, count: int) -> "Architecture":
        """Returns the model cut off after `count` layers, as `model.layers` asks."""
        count = min(count, self.layers)
        if count <= (first := min(self.experts.layers)):
            raise PostrainError(f"model.layers={count} leaves no layer with experts. Set at least {first + 1}.")
        if count < (fewest := self.attention.fewest_layers()):
            raise PostrainError(f"model.layers={count} leaves out a kind of attention. Set at least {fewest}.")
        experts = replace(self.experts, layers=frozenset(layer for layer in self.experts.layers if layer < count))
        return replace(self, layers=count, attention=self.attention.first_layers(count), experts=experts)

    @property
    def head(self) -> Projection:
        """The language-model head, as the projection that it is when it is quantized. It takes no adapter."""
        return Projection("", "lm_head", self.vocab, self.hidden, target="lm_head", split="rows")

    def attention_name(self, layer: int) -> str:
        return f"model.layers.{layer}.{self.attention.module_name(layer)}"

    def mlp_name(self, layer: int) -> str:
        return f"model.layers.{layer}.{self.experts.block if layer in self.experts.layers else 'mlp'}"

    def layer_projections(self, layer: int) -> Iterator[Projection]:
        yield from self.attention.projections(self.attention_name(layer), self.hidden, layer)
        mlp = self.mlp_name(layer)
        experts = self.experts
        if layer not in experts.layers:
            yield from self._gated_mlp(mlp, self.dense_width)
            return
        yield from self._gated_mlp(f"{mlp}.experts", experts.width, "experts", experts.count)
        if experts.shared_width:
            yield from self._gated_mlp(f"{mlp}.{experts.shared_name}", experts.shared_width, "shared_experts")

    def _gated_mlp(self, parent: str, width: int, target: str | None = None, experts: int = 0) -> Iterator[Projection]:
        gate, up, down = GATED_MLP
        for leaf in (gate, up):
            yield Projection(
                parent, leaf, width, self.hidden, target=target or leaf, experts=experts, split="rows", fused="gate_up"
            )
        yield Projection(parent, down, self.hidden, width, target=target or down, experts=experts, split="columns")

    def projections(self) -> Iterator[Projection]:
        """Yields the linear layers of all layers, in order."""
        for layer in range(self.layers):
            yield from self.layer_projections(layer)

    def siblings(self) -> list[list[Projection]]:
        """Returns all projections, with those that vLLM fuses (q, k and v; gate and up) in one list."""
        siblings: dict[tuple[str, str], list[Projection]] = {}
        for projection in self.projections():
            siblings.setdefault((projection.parent, projection.fused or projection.leaf), []).append(projection)
        return list(siblings.values())

    def fused_groups(self) -> Iterator[list[str]]:
        """Yields the names of each list of siblings' weights, for one expert at a time."""
        for group in self.siblings():
            for modules in zip(*(projection.modules() for projection in group), strict=True):
                yield [f"{module}.weight" for module in modules]

    def layer_plain_tensors(self, layer: int) -> Shapes:
        in_attention = self.attention.plain_tensors(self.hidden, layer)
        shapes = {f"{self.attention_name(layer)}.{name}": shape for name, shape in in_attention.items()}
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"model.layers.{layer}.{norm}.weight"] = (self.hidden,)
        if layer in self.experts.layers:
            router = f"{self.mlp_name(layer)}.{self.experts.router}"
            shapes[f"{router}.weight"] = (self.experts.count, self.hidden)
            if self.experts.sigmoid:
                shapes[f"{router}.e_score_correction_bias"] = (self.experts.count,)
            if self.experts.shared_gate:
                shapes[f"{self.mlp_name(layer)}.shared_expert_gate.weight"] = (1, self.hidden)
        return shapes

    def plain_tensors(self) -> Shapes:
        """Returns the shapes of the weights that are not projections, of which only the head may be quantized."""
        shapes = {EMBEDDING: (self.vocab, self.hidden), FINAL_NORM: (self.hidden,)}
        if not self.tied_embeddings:
            shapes[HEAD] = (self.vocab, self.hidden)
        for layer in range(self.layers):
            shapes |= self.layer_plain_tensors(layer)
        return shapes

    def tensors(self) -> Shapes:
        """Returns the shape of every weight, with each expert's under its own name."""
        shapes = self.plain_tensors()
        for projection in self.projections():
            for module in projection.modules():
                shapes[f"{module}.weight"] = (projection.out_features, projection.in_features)
        return shapes


def constants(part: Any, prefix: str = "") -> dict[str, Any]:
    """Returns every number in an `Architecture` by dotted name, such as `attention.heads`.

    Checkpoints store these names and values to recognize their base model, so renaming a field changes their format.
    """
    found: dict[str, Any] = {}
    for each in fields(part):
        if is_dataclass(value := getattr(part, each.name)):
            found |= constants(value, f"{prefix}{each.name}.")
        elif each.type in (int, float) or (each.type == float | None and value is not None):
            found[prefix + each.name] = value
    return found
