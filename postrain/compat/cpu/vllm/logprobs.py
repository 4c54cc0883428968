"""The sampled tokens' logprobs, on the kernel that the trainer uses."""

import torch
from torch import Tensor
from vllm.v1.worker.cpu import logprob

from postrain.cpu_kernels.rowwise import logprobs_and_entropy


def _token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    return torch.stack([logprobs_and_entropy(logits, ids, 1.0)[0] for ids in token_ids.T], 1)


def install() -> None:
    """Replaces vLLM's passes over the vocabulary. One of them finds each token's rank, which postrain never reads."""
    logprob.compute_token_logprobs = _token_logprobs
    logprob._compute_token_ranks = lambda _logits, token_ids: torch.zeros_like(token_ids)
