"""The bytes of each kind of state in one process, from the model's shapes alone."""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, Concatenate

from postrain.adapter.spec import AdapterSpec
from postrain.config import Config
from postrain.errors import PostrainError
from postrain.memory.share_base import shares_experts
from postrain.models.architecture import HEAD, Architecture
from postrain.models.projection import Projection
from postrain.nvfp4.codec import CPU_TILE_VALUES, GPU_BUFFER_VALUES
from postrain.nvfp4.formats import FormatLookup
from postrain.store.frozen_adapters import adapter_folder, stored_settings

PACKED = "packed base"
UNQUANTIZED = "unquantized base"
ADAPTER = "adapter"
FROZEN_ADAPTERS = "frozen adapters"
GRADIENTS = "gradients"
OPTIMIZER = "optimizer"
ACTIVATIONS = "activations"
DECODE_BUFFER = "decode buffer"
LOGITS = "logits"
KV_CACHE = "KV cache"
TRANSFER = "transfer"
RUNTIME = "runtime"
WORKSPACE = "workspace"

_VLLM_VOCABULARY_MULTIPLE = 64


def _remembered[**P, R](method: Callable[Concatenate["ModelFootprint", P], R]) -> Callable[..., R]:
    """Caches a count over all layers that depends on the layout only through its arguments."""

    @wraps(method)
    def cached(self: "ModelFootprint", /, *args: P.args, **kwargs: P.kwargs) -> R:
        key = method.__name__, args, tuple(kwargs.items())
        if key not in self.counts:
            self.counts[key] = method(self, *args, **kwargs)
        return self.counts[key]

    return cached


def _values(spec: AdapterSpec, layers: range, expert_ways: int) -> int:
    factors = spec.factors_of(layers).values()
    return sum(math.prod(factor.shape) // (expert_ways if factor.per_expert else 1) for factor in factors)


@dataclass(frozen=True)
class ModelFootprint:
    """The sizes of a model's lasting state in one trainer or sampler process, under a run's config.

    Results are bytes by kind of state, keyed by the names above. `activations.py` estimates what comes and goes.

        model = ModelFootprint(config, base.architecture, base.weight_format, gpu=True)
        model.rollout_state()[PACKED]  # the quantized weights on one sampler rank
    """

    config: Config
    architecture: Architecture
    formats: FormatLookup
    gpu: bool
    counts: dict[Hashable, Any] = field(default_factory=dict, compare=False, repr=False)

    def with_layout(self, config: Config) -> "ModelFootprint":
        """Returns the footprint under a config with the same `model` and `lora`, and reuses what has been counted."""
        return replace(self, config=config)

    @property
    @_remembered
    def spec(self) -> AdapterSpec:
        return AdapterSpec(self.architecture, self.config.lora)

    @property
    def value_bytes(self) -> int:
        return 2 if self.config.model.dtype == "bfloat16" else 4

    @cached_property
    def shares_experts(self) -> bool:
        return shares_experts(self.config, self.architecture, self.formats)

    def checkpoint_bytes(self) -> int:
        return 3 * 4 * self.adapter_values()  # master weights and Adam's two moments

    def _weights(self, projection: Projection, ways: int) -> Counter[str]:
        height = (projection.experts or 1) * projection.out_features
        width = projection.in_features
        by_columns = projection.split == "columns" and not projection.experts
        shape = (height, width // ways) if by_columns else (height // ways, width)
        weight_format = self.formats(projection.weight_name())
        kind = PACKED if weight_format.quantized else UNQUANTIZED
        return Counter({kind: weight_format.nbytes(*shape, self.value_bytes)})

    @_remembered
    def routed_experts(self, layers: range, ways: int) -> Counter[str]:
        """Returns the bytes of `1 / ways` of the routed experts in these layers."""
        projections = (each for layer in layers for each in self.architecture.layer_projections(layer))
        return sum((self._weights(each, ways) for each in projections if each.experts), Counter())

    @_remembered
    def other_weights(self, layers: range, tp: int) -> Counter[str]:
        """Returns the bytes of these layers' other frozen weights on one of `tp` ranks."""
        architecture = self.architecture
        sizes = Counter[str]()
        for layer in layers:
            sizes[UNQUANTIZED] += (
                sum(map(math.prod, architecture.layer_plain_tensors(layer).values())) * self.value_bytes
            )
            for projection in architecture.layer_projections(layer):
                if not projection.experts:
                    sizes.update(self._weights(projection, projection.shards(tp)))
        return sizes

    def _base(
        self, experts: Counter[str], others: Counter[str], rows: int, embedding: bool, head: bool
    ) -> Counter[str]:
        """Adds this rank's `rows` of the embedding and of the head, which may be one table."""
        architecture = self.architecture
        if architecture.tied_embeddings:
            embedding = embedding or head
            head = False
        sizes = Counter({PACKED: 0, UNQUANTIZED: embedding * rows * architecture.hidden * self.value_bytes})
        sizes.update(experts + others)
        if head:
            sizes.update(self._weights(replace(architecture.head, out_features=rows), 1))
        return sizes

    @_remembered
    def adapter_values(self, layers: range | None = None, expert_ways: int = 1) -> int:
        """Counts the adapter's parameters, in the whole model or on a rank with these layers and share of experts."""
        return _values(self.spec, layers or self.spec.layers, expert_ways)

    @_remembered
    def _frozen_values(self, layers: range, expert_ways: int) -> int:
        """Counts the parameters of the KL reference and the teacher. One that is not here yet counts as the run's."""
        config = self.config
        specs = [self.spec] * config.algo.kl.pulls_to_start
        if name := config.teacher.adapter:
            lora = config.lora
            with suppress(PostrainError):
                lora = stored_settings(adapter_folder(name), self.architecture)
            specs.append(AdapterSpec(self.architecture, lora))
        return sum(_values(spec, layers, expert_ways) for spec in specs)

    @_remembered
    def largest_bucket_bytes(self) -> int:
        """Returns the most of the adapter that a sync sends at a time."""
        return max(map(self.spec.values, self.spec.buckets())) * self.value_bytes

    def shared_bytes(self, layers: range) -> int:
        """Returns the bytes of packed experts that a trainer rank with these layers maps from its sampler rank."""
        return self.routed_experts(layers, self.config.trainer.ep)[PACKED] if self.shares_experts else 0

    def trainer_state(self, layers: range) -> Counter[str]:
        """Returns what a trainer rank holds for its pipeline stage's `layers`: base, adapter, gradients and moments.

        That is the state of a trainer by itself. Beside a sampler, it does not allocate its `shared_bytes`.
        """
        architecture = self.architecture
        trainer = self.config.trainer
        experts = self.routed_experts(layers, trainer.ep)
        others = self.other_weights(layers, trainer.tp)
        rows = -(-architecture.vocab // trainer.tp)
        sizes = self._base(experts, others, rows, layers.start == 0, layers.stop == architecture.layers)
        master = 4 * self.adapter_values(layers, trainer.ep)
        sizes.update({ADAPTER: master, GRADIENTS: master, OPTIMIZER: 2 * master})
        if frozen := self._frozen_values(layers, trainer.ep):
            sizes[FROZEN_ADAPTERS] = 4 * frozen
        return sizes

    def rollout_state(self) -> Counter[str]:
        """Returns what a sampler rank holds beside its KV cache: the base, and vLLM's slot for the adapter."""
        architecture = self.architecture
        rollout = self.config.rollout
        tp = rollout.tp
        layers = range(architecture.layers)
        rows = -(-architecture.vocab // _VLLM_VOCABULARY_MULTIPLE) * _VLLM_VOCABULARY_MULTIPLE // tp
        experts = self.routed_experts(layers, rollout.ranks)
        others = self.other_weights(layers, tp)
        sizes = self._base(experts, others, rows, embedding=True, head=True)
        sizes[UNQUANTIZED] += self._absorbed_values() // tp * self.value_bytes
        sizes[ADAPTER] = self._slot_values(tp, rollout.ranks, rollout.ep) * self.value_bytes
        return sizes

    @_remembered
    def _absorbed_values(self) -> int:
        """Counts the quantized weights that vLLM folds into attention, of which it keeps a decoded copy."""
        return sum(
            projection.out_features * projection.in_features
            for projection in self.architecture.projections()
            if projection.absorbed and self.formats(projection.weight_name()).quantized
        )

    @_remembered
    def _slot_values(self, tp: int, ranks: int, ep: int) -> int:
        """Counts the values that vLLM keeps for the adapter of every projection, whether it is a target or not."""
        width = 0
        for projection in self.architecture.projections():
            outer = projection.in_features
            inner = projection.out_features
            if projection.split == "columns":
                outer, inner = inner, outer
            if projection.experts:
                outers = 1 if self.spec.shared_outer else projection.experts // ep
                width += outers * outer + projection.experts * inner // ranks
            else:
                width += outer * (len(projection.sections) or 1) + inner // projection.shards(tp)
        return self.spec.served_rank * width

    @_remembered
    def active_parameters(self) -> int:
        """Counts the weights that one token is multiplied with, the output head's included."""
        architecture = self.architecture
        top_k = architecture.experts.top_k
        sizes = (p.out_features * p.in_features * (top_k if p.experts else 1) for p in architecture.projections())
        return sum(sizes) + architecture.vocab * architecture.hidden

    def cache_bytes_per_token(self) -> int:
        architecture = self.architecture
        tp = self.config.rollout.tp
        return architecture.attention.cache_bytes_per_token(architecture.layers, tp, self.value_bytes, self.gpu)

    def cache_bytes(self, tokens: int) -> int:
        """Returns what one sequence of so many tokens takes in a sampler rank's cache."""
        fixed = self.architecture.attention.cache_bytes_per_sequence(self.config.rollout.tp, self.value_bytes, self.gpu)
        return fixed + tokens * self.cache_bytes_per_token()

    @property
    def has_quantized_head(self) -> bool:
        return not self.architecture.tied_embeddings and self.formats(HEAD).quantized

    def route_bytes_per_token(self) -> int:
        """Returns what routing replay keeps of a token: the number of each chosen expert, in every layer."""
        experts = self.architecture.experts
        size = self.architecture.layers * experts.top_k * (1 if experts.count <= 256 else 2)
        return size if self.config.algo.routing_replay else 0

    def decode_buffer(self) -> int:
        if self.gpu:
            return GPU_BUFFER_VALUES * self.value_bytes
        return 4 * CPU_TILE_VALUES
