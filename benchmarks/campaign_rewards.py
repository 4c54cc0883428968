"""The rewards of the guard campaign's scenarios."""

import random


def digits(completion_ids: list[list[int]]) -> list[float]:
    """Pass or fail, so that groups come to agree. Ids 15 to 24 are the tiny model's digits."""
    return [float(2 * sum(15 <= token < 25 for token in ids) > len(ids)) for ids in completion_ids]


def varied_digits(completion_ids: list[list[int]]) -> list[float]:
    return [len({token for token in ids if 15 <= token < 25}) / 4 for ids in completion_ids]


def short(completion_ids: list[list[int]]) -> list[float]:
    return [float(ids[-1] in (256, 257, 258)) / len(ids) for ids in completion_ids]


def long(completion_ids: list[list[int]]) -> list[float]:
    return [float(len(ids)) for ids in completion_ids]


def huge(completion_ids: list[list[int]]) -> list[float]:
    return [1e40 * ids[0] for ids in completion_ids]


def flat(completion_ids: list[list[int]]) -> list[float]:
    return [0.5] * len(completion_ids)


def noisy(prompts: list[str], completion_ids: list[list[int]]) -> list[float]:
    """Nothing to learn: each prompt has its own chance of success, mostly near 0 or 1."""
    chances = [random.Random(prompt).betavariate(0.5, 0.5) for prompt in prompts]
    return [float(random.Random(str(ids)).random() < p) for ids, p in zip(completion_ids, chances, strict=True)]
