"""Routed experts and their adapters, multiplied from the packed bytes with the trainer's kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.oracle import nvfp4, unquantized

from postrain.compat.cpu.vllm.linear import slots_in_use
from postrain.nvfp4.codec import Packed, Weight
from postrain.nvfp4.groups import Groups
from postrain.nvfp4.ops import grouped_linear, grouped_lora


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
        experts = topk_ids.flatten().long() if expert_map is None else expert_map[topk_ids.flatten()].long()
        (here,) = torch.where(experts >= 0)  # the others are on another rank
        routes = here[experts[here].argsort(stable=True)]
        tokens = routes // topk_ids.shape[1]
        groups = Groups(experts[here].bincount(minlength=len(w1)).tolist())
        lora = self._lora_context
        in_use = _slots_of_tokens(lora) if lora else ()

        def project(x: Tensor, weight: Weight, name: str, parts: int) -> Sequence[Tensor]:
            outputs = grouped_linear(x, weight, groups).chunk(parts, 1)
            for slot, mask in in_use:
                a, b = (getattr(lora, f"{name}_lora_{side}_stacked") for side in "ab")
                for out, inner, outer in zip(outputs, a, b, strict=True) if lora.adapter_enabled[slot] else ():
                    change = grouped_lora(x, inner[slot], outer[slot], groups)
                    out.add_(change if mask is None else change * mask[tokens])
            return outputs

        gate, up = project(hidden_states.index_select(0, tokens), gate_up, "w13", 2)
        weighted = F.silu(gate) * up * topk_weights.flatten()[routes, None].to(up.dtype)
        (results,) = project(weighted, down, "w2", 1)
        output.copy_(torch.zeros(output.shape, dtype=torch.float32).index_add_(0, tokens, results.float()))


def install() -> None:
    """Makes vLLM choose this class. It looks one up in a fixed table, whose CPU entries need its C++ kernels."""
    unquantized.backend_to_kernel_cls = lambda _backend: [GroupedExperts]
    # Emulation is the one NVFP4 backend for which vLLM leaves the checkpoint's layout alone.
    nvfp4.backend_to_kernel_cls = lambda backend: [GroupedExperts] if backend is nvfp4.NvFp4MoeBackend.EMULATION else []
