"""What the rest of postrain asks of a kind of attention."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from postrain.models.projection import Projection

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class MicroBatch:
    """One forward and backward pass on one trainer rank, as far as its memory depends on it."""

    tokens: int
    hidden: int  # the width of the residual stream
    tp: int
    value_bytes: int  # of `model.dtype`
    gpu: bool
    fused_kernels: bool


class ActivationBytes(NamedTuple):
    """What a part of a layer keeps for its backward pass, and what it needs on top of that while it runs."""

    kept: int
    working: int


@dataclass(frozen=True)
class Attention(ABC):
    """The attention of all of a model's layers: its tensors, its memory, the layouts it allows and how it is served.

    The checkpoint reader, the memory planner, the layout checks and the sampler ask this object, and never test
    which kind it is. To add a kind:

    1. Subclass this in a new file of this folder, as a frozen dataclass. `grouped_query.py` is the shortest example.
       Write the abstract methods. The others suit attention over all keys that is alike in every layer.
    2. Say which Megatron modules compute it, in `postrain/trainer/attention_specs.py`.
    3. Return it from a family's `describe`, in `postrain/models/families/`.

    vLLM builds its own modules from config.json. To run on a CPU, they need a backend in `postrain/compat/cpu/vllm/`.

    Checkpoints record each `int` and `float` field by name (see `constants`), so a field must keep its name, and its
    value must be positive.
    """

    heads: int  # of queries; tensor parallelism divides them

    # Tensors

    def module_name(self, layer: int) -> str:
        """Returns what the checkpoint calls a layer's attention. The LoRA target `attention` covers that module."""
        return "self_attn"

    @abstractmethod
    def projections(self, parent: str, hidden: int, layer: int) -> Iterator[Projection]:
        """Yields a layer's linear layers. `parent` is their module, such as `model.layers.3.self_attn`."""

    @abstractmethod
    def plain_tensors(self, hidden: int, layer: int) -> Shapes:
        """Returns the shapes of a layer's other weights, such as norms and biases, by their names within `parent`."""

    def first_layers(self, count: int) -> Self:
        """Returns the attention of a model that ends after `count` layers. Fields that list layers must be cut."""
        return self

    def fewest_layers(self) -> int:
        """Returns how many of the model's first layers it takes to have every kind of layer."""
        return 1

    # Parallel layouts. A fault is a clause for the user, such as "3 does not divide the 8 heads", or None.

    @property
    @abstractmethod
    def output_width(self) -> int:
        """The width of all heads' outputs together, which has to split into whole blocks of a quantized weight."""

    def trainer_tp_fault(self, tp: int) -> str | None:
        """Says why Megatron cannot split it `tp` ways. `heads` and `output_width` are checked for every kind."""
        return None

    def rollout_tp_fault(self, tp: int) -> str | None:
        """Says why vLLM cannot split it `tp` ways. `heads` and `output_width` are checked for every kind."""
        return None

    def can_start_stage(self, layer: int) -> bool:
        """Returns whether a pipeline stage may begin here, where only the residual stream arrives."""
        return True

    # Memory, in bytes on one rank

    @abstractmethod
    def cache_bytes_per_token(self, layers: int, tp: int, value_bytes: int, gpu: bool) -> int:
        """Returns what a token takes in a sampler rank's KV cache, over all `layers`."""

    def cache_bytes_per_sequence(self, tp: int, value_bytes: int, gpu: bool) -> int:
        """Returns what a sequence takes in that cache whatever its length, such as a recurrent state."""
        return 0

    @abstractmethod
    def activation_bytes(self, batch: MicroBatch) -> ActivationBytes:
        """Estimates one layer's activations in the trainer. benchmarks/layer_memory.py shows how to measure them."""

    def bytes_kept_despite_recompute(self, batch: MicroBatch, layer: int) -> int:
        """Returns what a layer keeps beside its input when `trainer.recompute` drops its activations."""
        return 0

    def sampler_buffer_bytes(self) -> int:
        """Returns what vLLM's GPU kernels allocate once and keep, as seen on the simulated GPU."""
        return 170_000_000

    # Work, for the plan's estimates of time. `context` is how many tokens come before the one that is computed.

    def flops_per_token(self, layers: int, context: int) -> int:
        """Counts the operations of one token's scores and weighted values, over all heads and `layers`."""
        return layers * 4 * self.output_width * context

    def cache_bytes_read(self, layers: int, tp: int, value_bytes: int, context: int) -> int:
        """Returns what a sampler rank on a GPU reads from its KV cache to decode one token."""
        return context * self.cache_bytes_per_token(layers, tp, value_bytes, gpu=True)

    # The trainer

    @property
    @abstractmethod
    def can_share_prompts(self) -> bool:
        """Whether a pack may hold a prompt once for several completions, as `trainer.share_prompts` asks.

        That takes a mask over keys, so a recurrent kind cannot.
        """

    @property
    def has_sparse_kernels(self) -> bool:
        """Whether Megatron's fused kernels for sparse attention can run it."""
        return False

    # The sampler

    def gpu_fault(self) -> str | None:
        """Says in a sentence why vLLM's GPU kernels cannot run it, or returns None."""
        return None

    @abstractmethod
    def uses_flashinfer_downloads(self, has_cubin_package: bool) -> bool:
        """Returns whether vLLM, on Blackwell and with a bfloat16 cache, picks kernels that FlashInfer downloads."""

    def vllm_norm_eps(self) -> dict[str, float]:
        """Returns the epsilon of each norm for which vLLM takes a wrong one, by the end of the module's name."""
        return {}

    def min_test_context(self) -> int:
        """Returns how many tokens must come before those on which the engines are compared, to use all of it."""
        return 1
