"""Estimates what `rollout.carry_over` gains on GPUs, by playing steps through with made-up lengths.

Every forward pass costs what `step_time.py` estimates for its batch. The sequences are spread evenly over the ranks.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from postrain.memory.footprint import ModelFootprint
from postrain.memory.hardware import Hardware
from postrain.memory.plan import plan_of
from postrain.memory.step_time import assumed_lengths, forward_seconds, update_seconds

_STEPS = 24
_MEDIAN_SHARE = 1 / 8  # of `rollout.max_tokens`
# Standard deviations of a length's logarithm.
_BETWEEN_PROMPTS = 0.8
_WITHIN_A_GROUP = 0.5

ASSUMED_TAIL = "log-normal lengths whose median is an eighth of rollout.max_tokens"


@dataclass(eq=False)
class _Group:
    lengths: np.ndarray
    left: np.ndarray  # the tokens that each sample has yet to sample
    due: int


def carry_over_gain(model: ModelFootprint, hardware: Hardware) -> float:
    """Returns the trained tokens per second with carry-over, as a multiple of those without."""
    rollout = model.config.rollout
    shape = _STEPS * rollout.prompts_per_step, rollout.group_size
    random = np.random.default_rng(0)
    logarithms = random.normal(0, _BETWEEN_PROMPTS, (shape[0], 1)) + random.normal(0, _WITHIN_A_GROUP, shape)
    lengths = np.ceil(_MEDIAN_SHARE * rollout.max_tokens * np.exp(logarithms)).clip(1, rollout.max_tokens).astype(int)
    prompt, completion = assumed_lengths(model)
    update_s = _STEPS * update_seconds(model, hardware) * (prompt + lengths.mean()) / (prompt + completion)

    def seconds(carry_over: bool) -> float:
        config = replace(model.config, rollout=replace(rollout, carry_over=carry_over))
        sampling_s = sampling_seconds(model.with_layout(config), hardware, lengths)
        return max(sampling_s, update_s) if rollout.max_staleness else sampling_s + update_s

    return float(seconds(carry_over=False) / seconds(carry_over=True))


def sampling_seconds(model: ModelFootprint, hardware: Hardware, lengths: np.ndarray) -> float:
    """Estimates the sampling of a whole run, whose completions have these `[groups, group size]` lengths."""
    rollout = model.config.rollout
    ranks = rollout.workers * rollout.dp
    prompt, _ = assumed_lengths(model)
    context = prompt + math.ceil((lengths**2).sum() / lengths.sum() / 2)  # of the average sampled token
    cached = plan_of(model, hardware).kv_cache_bytes // model.cache_bytes(context)
    capacity = ranks * max(1, min(cached, rollout.max_sequences))
    prefill_s = forward_seconds(model, hardware, rollout.batch_tokens, context // 2, decoding=False)

    @cache
    def decoding_s(on_a_rank: int) -> float:
        return forward_seconds(model, hardware, on_a_rank, context, decoding=True)

    size = rollout.prompts_per_step
    seconds = 0.0
    begun = 0
    groups: list[_Group] = []
    for step in range(len(lengths) // size):
        new = lengths[begun : (step + 1) * size + rollout.extra_groups]
        begun += len(new)
        groups += [_Group(each, each.copy(), step + rollout.carry_over_steps) for each in new]
        unended = [group for group in groups if group.left.any()]
        tokens = sum(prompt + (group.lengths - group.left)[group.left > 0].sum() for group in unended)
        seconds += prefill_s * tokens / ranks / rollout.batch_tokens
        left = np.stack([group.left for group in groups])
        due = np.array([group.due <= step for group in groups])
        while left[due].any() or (~left.any(axis=1)).sum() < size:
            running = np.flatnonzero(left)[:capacity]
            passes = left.flat[running].min()
            seconds += passes * decoding_s(math.ceil(len(running) / ranks))
            left.flat[running] -= passes
        for group, rest in zip(groups, left, strict=True):
            group.left = rest
        batch = [group for group in groups if not group.left.any()][:size]  # the oldest first, so all that are due
        groups = [group for group in groups if group not in batch]
    return seconds
