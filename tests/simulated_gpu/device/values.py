"""The values that a run needs of a model too large to compute: routes, tokens and logprobs.

They are supplied where a kernel would write them. A logprob depends on the token, and on how many LoRA products of
this forward pass had a non-zero B. So the engines agree only if both really apply the whole adapter.
"""

import ctypes
import functools
import os
import random

import torch

from tests.simulated_gpu.device import launches
from tests.simulated_gpu.device.launches import launch

aten = torch.ops.aten
LORA_RANK = 16
TOKENS = (15, 16, 256)  # "0", "1" and the end of the text, in the tests' tokenizer
_LEAST_VOCABULARY_ROWS = 10_000  # on one rank; no other table that is looked up is as long
_LEAST_VOCABULARY = 100_000
_SUPPLIED = not os.environ.get("SIMULATED_GPU_ALL_VALUES")
_adapted = set()


@functools.cache
def _noise():
    return 0.05 * torch.randn(launches.MOST_VALUES, generator=torch.Generator().manual_seed(0))


def fill_with_noise(out):
    """For a matrix product that is not computed. It spreads tokens over the experts, and makes gradients non-zero."""
    out.copy_(_noise()[: out.numel()].view(out.shape))


def begin_forward_pass():
    _adapted.clear()


def meet_factor(address):
    """Notes a LoRA kernel's B, unless it begins with zeros."""
    if torch.frombuffer(ctypes.string_at(address, 2 * LORA_RANK), dtype=torch.bfloat16).any():
        _adapted.add(address)


def _meet_trainers_factor(factor):
    if factor[(0,) * factor.ndim]:
        _adapted.add(object())  # its address is that of a temporary


def meet_product(operator, args):
    if operator.overloadpacket in (aten.mm, aten._grouped_mm) and args[0].shape[-1] == LORA_RANK:
        launch(_meet_trainers_factor, args[1])


def write_logprobs(out, tokens):
    out.copy_(-1 - tokens % 8 / 8 - len(_adapted))


def write_tokens(out, seeds, positions):
    pairs = zip(seeds.tolist(), positions.tolist(), strict=True)
    out.copy_(torch.tensor([random.Random(seed + position).choice(TOKENS) for seed, position in pairs]))


def write_routes(ids, experts):
    """All experts in turn. Each token's are evenly spread, so that even a few tokens reach the first rank's."""
    tokens, top_k = ids.shape
    ids.copy_((torch.arange(tokens)[:, None] + torch.arange(top_k) * (experts // top_k)) % experts)


def supply(operator, args, result):
    """Writes a compiled operator's result, if it is one of these values."""
    name = operator.name()
    if name in ("aten::embedding", "aten::index.Tensor") and len(args[0]) >= _LEAST_VOCABULARY_ROWS:
        if args[0].ndim == 2 and args[0].dtype == torch.bfloat16:
            launch(begin_forward_pass)
    elif name == "aten::gather" and args[0].shape[-1] >= _LEAST_VOCABULARY and _SUPPLIED:
        launch(write_logprobs, result, args[2])
        return True
    elif name == "_moe_C::topk_softmax":
        launch(write_routes, args[1], args[3].shape[1])
    elif name == "_moe_C::grouped_topk":
        launch(write_routes, result[1], args[0].shape[1])
    return False
