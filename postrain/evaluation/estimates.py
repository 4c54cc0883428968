"""The figures of an evaluation, from a group of scored episodes on each held-out prompt."""

from collections.abc import Sequence
from statistics import mean
from typing import Any, NamedTuple

from postrain.algo.intervals import mean_reward, paired_difference, pass_at
from postrain.orchestrator.sample_records import plain
from postrain.tasks.data.rows import Prompt

Json = dict[str, Any]


class Row(NamedTuple):
    """One held-out prompt, with the key that its copies share and the rewards of those of its samples that have one."""

    prompt: Prompt
    key: bytes
    set_name: str
    rewards: list[float]


def estimates(rows: Sequence[Row], samples: int, threshold: float) -> Json | None:
    """Returns the mean reward and pass@k with their intervals, or None if no row has a reward."""
    if not (scored := [row for row in rows if row.rewards]):
        return None
    found = {"reward": mean_reward([row.rewards for row in scored], [row.key for row in scored])}
    passed = [sum(reward >= threshold for reward in row.rewards) for row in rows]
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        found[f"pass@{k}"] = pass_at(k, passed, samples, [row.key for row in rows])
    return {name: estimate._asdict() for name, estimate in found.items()}


def counts(rows: Sequence[Row], samples: int) -> Json:
    return {
        "prompts": len(rows),
        "distinct_prompts": len({row.key for row in rows}),
        "failed": sum(samples - len(row.rewards) for row in rows),
    }


def by_set(rows: Sequence[Row]) -> dict[str, list[Row]]:
    names = dict.fromkeys(row.set_name for row in rows)
    return {name: [row for row in rows if row.set_name == name] for name in names}


def difference(rows: Sequence[Row], others: Sequence[Row]) -> Json | None:
    """Compares two policies on the prompts for which both have a reward, or returns None if there are none."""
    if not (pairs := [pair for pair in zip(rows, others, strict=True) if pair[0].rewards and pair[1].rewards]):
        return None
    estimate = paired_difference(
        [row.rewards for row, _ in pairs], [other.rewards for _, other in pairs], [row.key for row, _ in pairs]
    )
    means = [(mean(row.rewards), mean(other.rewards)) for row, other in pairs]
    better = sum(own > other for own, other in means)
    worse = sum(own < other for own, other in means)
    return {**estimate._asdict(), "prompts": len(pairs), "better": better, "worse": worse}


def changed_prompts(rows: Sequence[Row], others: Sequence[Row]) -> list[Json]:
    """Returns the prompts whose mean reward differs between two policies, from the largest loss to the largest gain."""
    changes = [
        {
            "set": row.set_name,
            "source": row.prompt.source,
            "row": row.prompt.index,
            "group": group,
            "prompt": plain(row.prompt.content),
            "answer": plain(row.prompt.answer),
            "before": mean(other.rewards),
            "after": mean(row.rewards),
        }
        for group, (row, other) in enumerate(zip(rows, others, strict=True))
        if row.rewards and other.rewards and mean(row.rewards) != mean(other.rewards)
    ]
    return sorted(changes, key=lambda change: change["after"] - change["before"])
