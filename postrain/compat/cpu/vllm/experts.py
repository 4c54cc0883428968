"""Routed experts and their adapters, multiplied from the packed bytes with the trainer's kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.oracle import nvfp4, unquantized

from postrain.compat.cpu.vllm.linear import add_lora, factors_in, slots_in_use
from postrain.cpu_kernels.rowwise import sum_rows, swiglu
from postrain.nvfp4 import cpu
from postrain.nvfp4.codec import Packed, Weight
from postrain.nvfp4.groups import Groups
from postrain.nvfp4.ops import grouped_linear

_SIBLINGS = {"w13": 2, "w2": 1}


def _slots_of_tokens(lora: Any) -> Sequence[tuple[int, Tensor | None]]:
    """Returns the LoRA slots in use. Tokens from other data-parallel ranks bring theirs, also to an idle rank."""
    gathered = lora.local_token_lora_mapping
    return lora.punica_wrapper.in_use if gathered is None else slots_in_use(gathered)


class GroupedExperts(LoRAExpertsMixin, CPUUnquantizedExperts):
    """Sorts the tokens by expert, and runs each expert's SwiGLU and its LoRA on its group, in NVFP4 or 16 bits."""

    @staticmethod
    def is_supported_config(*_: Any) -> tuple[bool, None]:
        return True, None  # postrain.models admits plain SwiGLU experts only

    def process_weights_after_loading(self, layer: Any) -> None:
        """Leaves the checkpoint's bytes as they are."""

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        **_: Any,
    ) -> None:
        """Writes the weighted sum of this rank's experts to `output`, which like `hidden_states` is `[tokens, hidden]`.

        `w1` stacks each expert's gate and up projections, and `w2` its down projection. `topk_weights` and `topk_ids`
        are `[tokens, top_k]`. `expert_map` turns a global number into a local one, or into -1.
        """
        gate_up: Weight = w1
        down: Weight = w2
        if w1.dtype == torch.uint8:
            gate_up = Packed(w1, self.w1_scale, self.g1_alphas)
            down = Packed(w2, self.w2_scale, self.g2_alphas)
        experts = (topk_ids if expert_map is None else expert_map[topk_ids]).numpy().ravel()
        counts = np.bincount(experts + 1, minlength=w1.shape[0] + 1).tolist()
        routes = experts.argsort(kind="stable")[counts[0] :]  # the others are on another rank
        groups = Groups(counts[1:])
        tokens = torch.from_numpy(routes // topk_ids.shape[1])
        gate, up = self._project(hidden_states.index_select(0, tokens), gate_up, "w13", groups, tokens)
        weights = torch.from_numpy(topk_weights.float().numpy().ravel()[routes])
        (results,) = self._project(swiglu(gate, up, weights), down, "w2", groups, tokens)
        places = np.full(len(experts), -1)
        places[routes] = np.arange(len(routes))
        sum_rows(results, places.reshape(topk_ids.shape), output)

    def _project(self, x: Tensor, weight: Weight, name: str, groups: Groups, tokens: Tensor) -> Sequence[Tensor]:
        """Returns the outputs of the siblings that vLLM calls `name`. `tokens` has the token of each row of `x`."""
        siblings = _SIBLINGS[name]
        lora = self._lora_context
        adapters = [
            (factors_in(slot, *(getattr(lora, f"{name}_lora_{side}_stacked") for side in "ab")), mask)
            for slot, mask in (_slots_of_tokens(lora) if lora else ())
            if lora.adapter_enabled[slot]
        ]
        if len(adapters) == 1 and adapters[0][1] is None and cpu.fuses_adapters(x, weight):
            outs = [x.new_empty(x.shape[0], weight.shape[1] // siblings) for _ in range(siblings)]
            cpu.adapted_matmul(outs, x, weight, adapters[0][0], groups)
            return outs
        outputs = grouped_linear(x, weight, groups).chunk(siblings, 1)
        for factors, mask in adapters:
            add_lora(outputs, x, factors, groups, None if mask is None else mask[tokens])
        return outputs


def install() -> None:
    """Makes vLLM choose this class. It looks one up in a fixed table, whose CPU entries need its C++ kernels."""
    unquantized.backend_to_kernel_cls = lambda _backend: [GroupedExperts]
    # Emulation is the one NVFP4 backend for which vLLM leaves the checkpoint's layout alone.
    nvfp4.backend_to_kernel_cls = lambda backend: [GroupedExperts] if backend is nvfp4.NvFp4MoeBackend.EMULATION else []
