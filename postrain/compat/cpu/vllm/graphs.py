"""Replays the forward pass of a decoding step, as vLLM does with CUDA graphs on a GPU.

The model's Python would otherwise take a quarter of a step. vLLM keeps the tokens and their positions in buffers
that stay where they are. Attention's arrays are new in each step, and are copied into the recorded ones.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from postrain.compat.cpu.vllm.attention import TorchAttentionImpl, TorchAttentionMetadata
from postrain.compat.cpu.vllm.linear import slot_of_all
from postrain.compat.vllm import lora_manager_of
from postrain.cpu_kernels.graph import Graph

_MOST_TOKENS = 64  # a graph keeps every layer's activations, and gains little for more
_MOST_SPARE_ROWS = 128  # summed over a graph's replays: they cost about as much as recording a smaller one


class ReplayedForward:
    """Replaces a model's `forward`. Of several decoding steps in a row, it records the second and replays the rest.

    A graph also serves a batch that has shrunk. Its spare rows attend to nothing, and go to no expert.
    """

    def __init__(self, forward: Callable[..., Tensor], punica_wrapper: Any) -> None:
        self._forward = forward
        self._punica_wrapper = punica_wrapper
        self._last_key: Hashable = None
        self._graph: Graph | None = None
        self._recorded_metadata: TorchAttentionMetadata | None = None  # whose arrays the graph points into
        self._spare_rows = 0
        self.obstacle: str | None = None  # what has kept this model from being replayed
        self.replays = 0

    def __call__(self, **inputs: Any) -> Tensor:
        metadata = _metadata_of_all_layers()
        key = self._key(inputs, metadata) if metadata else None
        repeats = key is not None and key == self._last_key
        self._last_key = key
        if metadata is None or not repeats or self.obstacle:
            self._graph = None
            return self._forward(**inputs)
        tokens = metadata.num_actual_tokens
        graph = self._replay(metadata) or self._record(metadata, inputs)
        return graph.result[:tokens].clone()

    def _replay(self, metadata: TorchAttentionMetadata) -> Graph | None:
        """Replays the graph for this step and returns it, unless it is time for a new one."""
        graph = self._graph
        recorded = self._recorded_metadata
        if not (graph and recorded and recorded.has_room_for(metadata) and graph.is_valid()):
            return None
        self._spare_rows += recorded.num_actual_tokens - metadata.num_actual_tokens
        if self._spare_rows > _MOST_SPARE_ROWS:
            return None
        recorded.refill(metadata)
        graph.replay(metadata.num_actual_tokens)
        self.replays += 1
        return graph

    def _record(self, metadata: TorchAttentionMetadata, inputs: dict[str, Any]) -> Graph:
        _ = metadata.slots, metadata.sequences  # which read tensors when they are first used
        self._graph = None  # so that the new one can have its memory
        self._graph = Graph.record(partial(self._forward, **inputs))
        self._recorded_metadata = metadata
        self._spare_rows = 0
        self.obstacle = self._graph.obstacle
        return self._graph

    def _key(self, inputs: dict[str, Any], metadata: TorchAttentionMetadata) -> Hashable:
        """Returns what a step must have in common with a graph, or None if it is not worth one."""
        slot = slot_of_all(self._punica_wrapper.in_use)
        if slot is None or not metadata.only_decodes or metadata.num_actual_tokens > _MOST_TOKENS:
            return None
        buffers = [(name, each.data_ptr(), each.stride()) for name, each in inputs.items() if each is not None]
        return slot, torch.get_num_threads(), *buffers


def _metadata_of_all_layers() -> TorchAttentionMetadata | None:
    """Returns the metadata of the step under way, if all layers have the same."""
    if not (by_layer := get_forward_context().attn_metadata):  # as in a dummy step
        return None
    first, *others = by_layer.values()
    return first if all(other is first for other in others) else None


def replay_decoding(runner: Any) -> None:
    """Has a loaded model replay its steps, if it is on one rank and has only grouped-query attention."""
    model = runner.get_model()
    layers = [module for module in model.modules() if isinstance(module, AttentionLayerBase)]
    is_plain = all(type(getattr(layer, "impl", None)) is TorchAttentionImpl for layer in layers)
    if is_plain and runner.vllm_config.parallel_config.world_size_across_dp == 1:
        for layer in layers:
            layer.use_direct_call = True  # a replay would run the Python inside PyTorch's operation again
        (punica_wrapper,) = lora_manager_of(runner).punica_wrapper_mapping.values()
        model.forward = ReplayedForward(model.forward, punica_wrapper)
