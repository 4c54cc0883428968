"""Patches of vLLM on every device, and what postrain takes from its private state."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor
from vllm.config import ParallelConfig
from vllm.distributed.aux_output_connector import worker
from vllm.lora.lora_model import LoRAModel
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from postrain.nvfp4.ops import head_logits


def record_routes_on_every_rank() -> None:
    """Tells vLLM's record of routed experts that this rank is the first, whichever it is.

    vLLM keeps that record on the first rank only, and has no setting for it. Every other rank's scheduler would fail.
    """
    worker.get_tp_group = lambda: SimpleNamespace(is_first_rank=True)


def keep_tokens_whole_for_experts() -> None:
    """Switches off the split of an expert layer's tokens over the tensor-parallel ranks.

    vLLM makes that split whenever both `tp` and `dp` are above 1, and has no setting for it. Its LoRA refuses it.
    """
    ParallelConfig.use_sequence_parallel_moe = False


def compute_logits_as_the_trainer() -> None:
    """Sends the head's product through the trainer's kernels, which give float32 logits from a weight in any format.

    vLLM refuses that for a quantized head, and on a CPU it would convert a plain one at every step.
    """
    LogitsProcessor._apply_head = _head_logits


def _head_logits(_processor: Any, head: Any, hidden: Tensor, _bias: None) -> Tensor:
    method = head.quant_method
    return head_logits(hidden, method.head_weight(head) if hasattr(method, "head_weight") else head.weight)


def lora_manager_of(runner: Any) -> Any:
    """Returns the manager of a model runner's LoRA slots. The public one around it loads adapters from files only."""
    return runner.lora_manager._adapter_manager


def end_at_next_token(engine: Any) -> None:
    """Lowers the length limit of each request that has begun to its next token, and aborts the others.

    An abort would return nothing of a request. One that ends at its limit returns its tokens, logprobs and routes.
    """
    requests = engine.engine_core.engine_core.scheduler.requests
    under_way = {name: requests[name] for name in engine.output_processor.request_states}
    for request in under_way.values():
        request.max_tokens = request.num_output_tokens + 1
    if unbegun := [name for name, request in under_way.items() if not request.num_output_tokens]:
        engine.abort_request(unbegun, internal=True)


def activate_empty_adapter(manager: Any, lora_id: int, rank: int) -> None:
    """Gives the slot to an adapter without tensors, so that the real ones can be written straight into it.

    vLLM's `add_adapter` would want a whole copy on the host first.
    """
    manager.remove_all_adapters()
    manager._registered_adapters[lora_id] = LoRAModel(lora_id, rank, {})
    manager.activate_adapter(lora_id)
