"""GRPO, as a start for your own objective: algo.advantage=examples/grpo.py:advantage algo.loss=examples/grpo.py:loss"""

from statistics import fmean, stdev

import torch


def advantage(rewards):
    """Gets the rewards of one prompt's samples, and returns a number for each."""
    spread = stdev(rewards)
    return [(reward - fmean(rewards)) / (spread + 1e-4) if spread else 0.0 for reward in rewards]


def loss(logprobs, old_logprobs, advantages):
    """Gets flat tensors with an entry for each sampled token, and returns one more."""
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
