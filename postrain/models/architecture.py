"""What postrain needs to know of a model, independent of the engine that runs it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

from postrain.errors import PostrainError

GATED_MLP = ("gate_proj", "up_proj", "down_proj")
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
FINAL_NORM = "model.norm.weight"


@dataclass(frozen=True)
class Projection:
    """A linear layer under its Hugging Face name. With `experts`, one for each routed expert."""

    parent: str
    leaf: str
    out_features: int
    in_features: int
    target: str  # the entry of `lora.targets` that selects it
    experts: int = 0
    fused: str | None = None  # vLLM joins the siblings that share this label, under one global scale

    @property
    def name(self) -> str:
        return f"{self.parent}.{self.leaf}"

    def module(self, expert: int) -> str:
        return f"{self.parent}.{expert}.{self.leaf}" if self.experts else self.name

    def modules(self) -> list[str]:
        return [self.module(expert) for expert in range(self.experts or 1)]


@dataclass(frozen=True)
class GroupedQueryAttention:
    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool = False
    softmax_scale: float | None = None
    qkv_bias: bool = False
    rotary_share: float = 1.0  # of each head

    def projections(self, parent: str, hidden: int, layer: int) -> Iterator[Projection]:
        queries = self.heads * self.head_dim
        keys = self.kv_heads * self.head_dim
        for leaf, size in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)):
            yield Projection(parent, leaf, size, hidden, leaf, fused="qkv")
        yield Projection(parent, "o_proj", hidden, queries, "o_proj")

    def plain_tensors(self, hidden: int, layer: int) -> dict[str, tuple[int, ...]]:
        norms = dict.fromkeys(("q_norm.weight", "k_norm.weight"), (self.head_dim,)) if self.qk_norm else {}
        biased = [p for p in self.projections("", hidden, layer) if self.qkv_bias and p.fused]
        return {**norms, **{f"{projection.leaf}.bias": (projection.out_features,) for projection in biased}}


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float
    mscale: float
    mscale_all_dim: float


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    heads: int
    q_rank: int
    kv_rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    latent_norm_eps: float
    yarn: Yarn | None = None

    def projections(self, parent: str, hidden: int, layer: int) -> Iterator[Projection]:
        for leaf, height, width, fused in (
            ("q_a_proj", self.q_rank, hidden, "qkv_a"),
            ("kv_a_proj_with_mqa", self.kv_rank + self.rope_dim, hidden, "qkv_a"),
            ("q_b_proj", self.heads * (self.nope_dim + self.rope_dim), self.q_rank, None),
            ("kv_b_proj", self.heads * (self.nope_dim + self.v_dim), self.kv_rank, None),
            ("o_proj", hidden, self.heads * self.v_dim, None),
        ):
            yield Projection(parent, leaf, height, width, leaf, fused=fused)

    def plain_tensors(self, hidden: int, layer: int) -> dict[str, tuple[int, ...]]:
        return {"q_a_layernorm.weight": (self.q_rank,), "kv_a_layernorm.weight": (self.kv_rank,)}


@dataclass(frozen=True, kw_only=True)
class SparseLatentAttention(LatentAttention):
    """Over the `index_topk` keys that an indexer picks. A layer without one reuses the last one's choice."""

    index_heads: int
    index_dim: int
    index_topk: int
    has_indexer: tuple[bool, ...]

    def projections(self, parent: str, hidden: int, layer: int) -> Iterator[Projection]:
        yield from super().projections(parent, hidden, layer)
        if self.has_indexer[layer]:
            yield Projection(f"{parent}.indexer", "wq_b", self.index_heads * self.index_dim, self.q_rank, "wq_b")
            yield Projection(f"{parent}.indexer", "wk", self.index_dim, hidden, "wk")

    def plain_tensors(self, hidden: int, layer: int) -> dict[str, tuple[int, ...]]:
        shapes = super().plain_tensors(hidden, layer)
        if self.has_indexer[layer]:
            shapes["indexer.k_norm.weight"] = shapes["indexer.k_norm.bias"] = (self.index_dim,)
            shapes["indexer.weights_proj.weight"] = (self.index_heads, hidden)
        return shapes


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    width: int
    layers: frozenset[int]
    block: str = "mlp"
    router: str = "gate"
    shared_width: int = 0
    sigmoid: bool = False  # sigmoid scores, chosen with a bias; otherwise softmax
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1


def constants(part: Any, prefix: str = "") -> dict[str, Any]:
    """Every number in an `Architecture`, by dotted name."""
    found: dict[str, Any] = {}
    for each in fields(part):
        if is_dataclass(value := getattr(part, each.name)):
            found |= constants(value, f"{prefix}{each.name}.")
        elif each.type in (int, float) or (each.type == float | None and value is not None):
            found[prefix + each.name] = value
    return found


@dataclass(frozen=True)
class Architecture:
    model_type: str
    layers: int
    hidden: int
    vocab: int
    max_positions: int
    dense_width: int
    norm_eps: float
    rope_theta: float
    tied_embeddings: bool
    attention: GroupedQueryAttention | LatentAttention
    experts: Experts
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    refused_targets: dict[str, str] = field(default_factory=dict)  # with the reason
    stored_suffixes: dict[str, str] = field(default_factory=dict)  # other names that checkpoints use, to ours
    vllm_overrides: dict[str, Any] = field(default_factory=dict)  # config entries that vLLM reads differently

    def first_layers(self, count: int) -> "Architecture":
        count = min(count, self.layers)
        attention = self.attention
        if count <= (first := min(self.experts.layers)):
            raise PostrainError(f"model.layers={count} leaves no layer with experts. Set at least {first + 1}.")
        if isinstance(attention, SparseLatentAttention):
            attention = replace(attention, has_indexer=attention.has_indexer[:count])
        experts = replace(self.experts, layers=frozenset(layer for layer in self.experts.layers if layer < count))
        return replace(self, layers=count, attention=attention, experts=experts)

    def mlp_name(self, layer: int) -> str:
        return f"model.layers.{layer}.{self.experts.block if layer in self.experts.layers else 'mlp'}"

    def layer_projections(self, layer: int) -> Iterator[Projection]:
        yield from self.attention.projections(f"model.layers.{layer}.self_attn", self.hidden, layer)
        mlp = self.mlp_name(layer)
        experts = self.experts
        if layer not in experts.layers:
            yield from self._gated_mlp(mlp, self.dense_width)
            return
        yield from self._gated_mlp(f"{mlp}.experts", experts.width, "experts", experts.count)
        if experts.shared_width:
            yield from self._gated_mlp(f"{mlp}.shared_experts", experts.shared_width, "shared_experts")

    def _gated_mlp(self, parent: str, width: int, target: str | None = None, experts: int = 0) -> Iterator[Projection]:
        gate, up, down = GATED_MLP
        yield Projection(parent, gate, width, self.hidden, target or gate, experts, "gate_up")
        yield Projection(parent, up, width, self.hidden, target or up, experts, "gate_up")
        yield Projection(parent, down, self.hidden, width, target or down, experts)

    def projections(self) -> Iterator[Projection]:
        """The weights that may be NVFP4."""
        for layer in range(self.layers):
            yield from self.layer_projections(layer)

    def siblings(self) -> list[list[Projection]]:
        """All projections, those that vLLM fuses side by side."""
        siblings: dict[tuple[str, str], list[Projection]] = {}
        for projection in self.projections():
            siblings.setdefault((projection.parent, projection.fused or projection.leaf), []).append(projection)
        return list(siblings.values())

    def fused_groups(self) -> Iterator[list[str]]:
        """The names of the siblings' weights, for one expert at a time."""
        for group in self.siblings():
            for modules in zip(*(projection.modules() for projection in group), strict=True):
                yield [f"{module}.weight" for module in modules]

    def layer_plain_tensors(self, layer: int) -> dict[str, tuple[int, ...]]:
        prefix = f"model.layers.{layer}"
        shapes = {f"{prefix}.self_attn.{k}": v for k, v in self.attention.plain_tensors(self.hidden, layer).items()}
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"{prefix}.{norm}.weight"] = (self.hidden,)
        if layer in self.experts.layers:
            router = f"{self.mlp_name(layer)}.{self.experts.router}"
            shapes[f"{router}.weight"] = (self.experts.count, self.hidden)
            if self.experts.sigmoid:
                shapes[f"{router}.e_score_correction_bias"] = (self.experts.count,)
        return shapes

    def plain_tensors(self) -> dict[str, tuple[int, ...]]:
        """The weights that are never quantized, with their shapes."""
        shapes = {EMBEDDING: (self.vocab, self.hidden), FINAL_NORM: (self.hidden,)}
        if not self.tied_embeddings:
            shapes[HEAD] = (self.vocab, self.hidden)
        for layer in range(self.layers):
            shapes |= self.layer_plain_tensors(layer)
        return shapes

    def tensors(self) -> dict[str, tuple[int, ...]]:
        shapes = self.plain_tensors()
        for projection in self.projections():
            for module in projection.modules():
                shapes[f"{module}.weight"] = (projection.out_features, projection.in_features)
        return shapes
