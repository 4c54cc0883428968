"""Routed experts and their adapters, multiplied from the packed bytes with the trainer's kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.oracle import nvfp4, unquantized

from postrain.compat.cpu.vllm.linear import add_lora, factors_in, slot_of_all, slots_in_use
from postrain.cpu_kernels.graph import assumed, wanted_rows
from postrain.cpu_kernels.routing import sort_routes
from postrain.cpu_kernels.rowwise import sum_rows, swiglu
from postrain.nvfp4 import cpu
from postrain.nvfp4.codec import Packed, Weight
from postrain.nvfp4.groups import Groups, GroupsFromTensor
from postrain.nvfp4.ops import grouped_linear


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
        local_ids = topk_ids if expert_map is None else expert_map[topk_ids]
        routes = sort_routes(local_ids, topk_weights, w1.shape[0], wanted_rows())
        # The CPU's router names only real experts, so a rank with all of them has a row for every route.
        # A replay for fewer tokens leaves the last rows as they were, and in no group.
        rows = topk_ids.numel() if expert_map is None else int(routes.bounds[-1])
        groups = GroupsFromTensor(routes.bounds, rows)
        tokens = routes.tokens[:rows]
        gate, up = self._project(hidden_states.index_select(0, tokens), gate_up, "w13", groups, tokens).chunk(2, 1)
        results = self._project(swiglu(gate, up, routes.weights[:rows]), down, "w2", groups, tokens)
        sum_rows(results, routes.places, output)

    def _project(self, x: Tensor, weight: Weight, name: str, groups: Groups, tokens: Tensor) -> Tensor:
        """Returns the outputs of the siblings that vLLM calls `name`. `tokens` has the token of each row of `x`."""
        if not (lora := self._lora_context):
            return grouped_linear(x, weight, groups)
        a = getattr(lora, f"{name}_lora_a_stacked")
        b = getattr(lora, f"{name}_lora_b_stacked")
        enabled = assumed(lora.adapter_enabled)
        in_use = [(slot, mask) for slot, mask in _slots_of_tokens(lora) if enabled[slot]]
        if (only := slot_of_all(in_use)) is not None and cpu.fuses_adapters(x, weight):
            return lora.punica_wrapper.product(weight, a, b, only, groups)(x, groups)
        out = grouped_linear(x, weight, groups)
        for slot, mask in in_use:
            add_lora(out.chunk(len(a), 1), x, factors_in(slot, a, b), groups, None if mask is None else mask[tokens])
        return out


def install() -> None:
    """Makes vLLM choose this class. It looks one up in a fixed table, whose CPU entries need its C++ kernels."""
    unquantized.backend_to_kernel_cls = lambda _backend: [GroupedExperts]
    # Emulation is the one NVFP4 backend for which vLLM leaves the checkpoint's layout alone.
    nvfp4.backend_to_kernel_cls = lambda backend: [GroupedExperts] if backend is nvfp4.NvFp4MoeBackend.EMULATION else []
