"""The bytes of each kind of state in one process, from the model's shapes alone."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from postrain.adapter.spec import AdapterSpec
from postrain.config import Config
from postrain.models.architecture import Architecture
from postrain.models.projection import Projection
from postrain.nvfp4.codec import CPU_TILE_VALUES, GPU_BUFFER_VALUES
from postrain.nvfp4.formats import FormatLookup

PACKED = "packed base"
UNQUANTIZED = "unquantized base"
ADAPTER = "adapter"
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

    @cached_property
    def spec(self) -> AdapterSpec:
        return AdapterSpec(self.architecture, self.config.lora)

    @property
    def value_bytes(self) -> int:
        return 2 if self.config.model.dtype == "bfloat16" else 4

    def checkpoint_bytes(self) -> int:
        return 3 * 4 * self.adapter_values()  # master weights and Adam's two moments

    def base(self, layers: range, tp: int, expert_ways: int, vocabulary_rows: int) -> Counter[str]:
        """Returns the bytes of a rank's frozen weights, for these layers and `1 / expert_ways` of their experts."""
        architecture = self.architecture
        sizes = Counter({PACKED: 0, UNQUANTIZED: 0})
        plain = vocabulary_rows * architecture.hidden
        for layer in layers:
            plain += sum(map(math.prod, architecture.layer_plain_tensors(layer).values()))
            for projection in architecture.layer_projections(layer):
                ways = expert_ways if projection.experts else projection.shards(tp)
                values = (projection.experts or 1) * projection.out_features * projection.in_features // ways
                weight_format = self.formats(projection.weight_name())
                kind = PACKED if weight_format.quantized else UNQUANTIZED
                sizes[kind] += weight_format.nbytes(values, self.value_bytes)
        sizes[UNQUANTIZED] += plain * self.value_bytes
        return sizes

    def adapter_values(self, layers: range | None = None, expert_ways: int = 1) -> int:
        """Counts the adapter's parameters, in the whole model or on a rank with these layers and share of experts."""
        factors = self.spec.factors_of(layers or self.spec.layers).values()
        return sum(math.prod(factor.shape) // (expert_ways if factor.per_expert else 1) for factor in factors)

    def trainer_state(self, layers: range) -> Counter[str]:
        """Returns what a trainer rank holds for its pipeline stage's `layers`: base, adapter, gradients and moments."""
        architecture = self.architecture
        trainer = self.config.trainer
        tables = (layers.start == 0) + (layers.stop == architecture.layers)
        if architecture.tied_embeddings:
            tables = min(tables, 1)
        sizes = self.base(layers, trainer.tp, trainer.ep, tables * -(-architecture.vocab // trainer.tp))
        master = 4 * self.adapter_values(layers, trainer.ep)
        sizes.update({ADAPTER: master, GRADIENTS: master, OPTIMIZER: 2 * master})
        return sizes

    def rollout_state(self) -> Counter[str]:
        """Returns what a sampler rank holds beside its KV cache: the base, and vLLM's slot for the adapter."""
        architecture = self.architecture
        tp = self.config.rollout.tp
        rows = -(-architecture.vocab // _VLLM_VOCABULARY_MULTIPLE) * _VLLM_VOCABULARY_MULTIPLE // tp
        sizes = self.base(range(architecture.layers), tp, tp, rows * (1 if architecture.tied_embeddings else 2))
        for projection in architecture.projections():
            # vLLM folds it into attention, for which a GPU lays it out anew and a CPU only decodes it.
            if projection.absorbed and (self.gpu or self.formats(projection.weight_name()).quantized):
                sizes[UNQUANTIZED] += projection.out_features * projection.in_features // tp * self.value_bytes
        sizes[ADAPTER] = sum(map(self._adapter_slot, architecture.projections())) * self.value_bytes
        return sizes

    def _adapter_slot(self, projection: Projection) -> int:
        """Counts the values that vLLM keeps for a projection's adapter, whether it is a target or not."""
        rollout = self.config.rollout
        outer = projection.in_features
        inner = projection.out_features
        if projection.split == "columns":
            outer, inner = inner, outer
        if not projection.experts:
            return self.spec.served_rank * (outer + inner // projection.shards(rollout.tp))
        local = projection.experts // (rollout.tp if rollout.expert_parallel else 1)
        outers = 1 if self.spec.shared_outer else local
        return self.spec.served_rank * (outers * outer + projection.experts * inner // rollout.tp)

    def cache_bytes_per_token(self) -> int:
        architecture = self.architecture
        tp = self.config.rollout.tp
        return architecture.attention.cache_bytes_per_token(architecture.layers, tp, self.value_bytes, self.gpu)

    def decode_buffer(self) -> int:
        if self.gpu:
            return GPU_BUFFER_VALUES * self.value_bytes
        return 4 * CPU_TILE_VALUES
