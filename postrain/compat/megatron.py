"""Patches that Megatron-Core needs on every device. Those for a CPU are in `postrain.compat.cpu.megatron`."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.experimental_attention_variant import dsa_kernels
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from postrain.errors import PostrainError

# The tilelang backend lacks this all-in-one hook. Megatron then calls the two separate ones, which is as good.
_OPTIONAL_HOOK = "run_fused_dsa_attention"


def allow_latent_attention_without_transformer_engine() -> None:
    """Gives latent attention an empty tuple in place of Transformer Engine's `QuantizedTensor`, if that is missing.

    Megatron sets the name to None then, and still hands it to `isinstance`.
    """
    multi_latent_attention.QuantizedTensor = multi_latent_attention.QuantizedTensor or ()


def keep_router_off_transformer_engine() -> None:
    """Makes the router multiply with PyTorch. It would use Transformer Engine's GEMM, even for tensors on a CPU."""
    moe_utils.te_general_gemm = None


def override_expert_choice(router: Any, choose: Callable[[Tensor], Tensor]) -> None:
    """Has a router use the experts `choose(own)` in place of its `own` choice. Both are `[tokens, top_k]`.

    The experts' weights still come from the router's scores. Megatron's `RouterReplay` is meant for this, but its
    queue of indices assumes one order of forward and backward passes.
    """
    router.router_replay = _RouterReplay(choose)


class _RouterReplay:
    """Has the one method that Megatron's routing calls on its `RouterReplay`."""

    def __init__(self, choose: Callable[[Tensor], Tensor]) -> None:
        self._choose = choose

    def get_replay_topk(
        self,
        scores: Tensor,
        topk: int,
        num_groups: int | None,
        group_topk: int | None,
        default_compute_topk: Callable[..., tuple[Tensor, Tensor]],
    ) -> tuple[Tensor, Tensor]:
        _, own = default_compute_topk(scores, topk, num_groups=num_groups, group_topk=group_topk)
        chosen = self._choose(own)
        return scores.gather(1, chosen), chosen


def skip_needless_sorting(dispatcher: Any) -> None:
    """Keeps the dispatcher of a rank that has all experts from sorting its tokens by expert a second time.

    They are in that order already, but Megatron copies them all the same, before the experts and after. It leaves that
    out for a rank with one expert, and reads this count for nothing else without expert parallelism.
    """
    dispatcher.num_local_experts = 1


def refuse_sparse_attention_fallback() -> None:
    """Makes it an error if a fused kernel of sparse attention declines a call.

    Megatron would build the scores of every pair of tokens instead. Its only sign of that is a debug message, so a
    filter on its logger raises the error.
    """
    logger = logging.getLogger(dsa_kernels.__name__)
    logger.setLevel(logging.DEBUG)
    logger.addFilter(_raise_on_fallback)


def _raise_on_fallback(record: logging.LogRecord) -> bool:
    if "falling back" in (message := record.getMessage()) and _OPTIONAL_HOOK not in message:
        raise PostrainError(
            f"{message} Without that kernel, attention takes memory for every pair of tokens. "
            "To accept this, set trainer.fused_kernels=false and check `python -m postrain plan`."
        )
    return False


def keep_sparse_attention_output() -> None:
    """Makes tilelang's sparse attention keep its output for the backward pass.

    Megatron runs the forward kernel again there, to save memory. Under `trainer.recompute` that is the third run of
    the costliest kernel, and saves the output of just one layer.
    """
    from megatron.core.transformer.experimental_attention_variant.ops import sparse_mla, tilelang_dsa  # slow imports

    class SparseMLA(torch.autograd.Function):
        """Takes `[1, tokens, heads, width]` tensors. The kernels give zeros to a query without keys."""

        @staticmethod
        def forward(ctx: Any, query: Tensor, key: Tensor, chosen: Tensor, scale: float) -> tuple[Tensor, Tensor]:
            # tilelang checks even the stride of a batch of one, which its interface sets if it is given no batch.
            (query,), (key,), (chosen,) = query, key, chosen
            output, log_sums = sparse_mla.sparse_mla_fwd_interface(query, key, chosen, sm_scale=scale)
            ctx.save_for_backward(query, key, chosen, output, log_sums)
            ctx.scale = scale
            return output[None], log_sums[None]

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None, None]:
            query, key, chosen, output, log_sums = ctx.saved_tensors
            output_grad = grads[0][0].contiguous()
            query_grad, key_grad = sparse_mla.sparse_mla_bwd(
                query, key, output, output_grad, chosen, log_sums, sm_scale=ctx.scale
            )
            return query_grad[None], key_grad[None], None, None

    if tilelang_dsa.SparseMLA is not None:  # without tilelang it stays None, so that the kernel declines
        tilelang_dsa.SparseMLA = SparseMLA


class OwnDownProjections:
    """Megatron accepts only its own classes for the two down projections, so they are exchanged once it is built."""

    def __init__(self, *, submodules: Any, **megatron: Any) -> None:
        stand_ins = replace(
            submodules, linear_q_down_proj=ColumnParallelLinear, linear_kv_down_proj=ColumnParallelLinear
        )
        megatron["submodules"] = stand_ins
        super().__init__(**megatron)
        self.linear_q_down_proj = submodules.linear_q_down_proj()
        self.linear_kv_down_proj = submodules.linear_kv_down_proj()
