"""The metrics of an evaluation during training: over all held-out prompts, and for each set."""

from collections.abc import Sequence

from postrain.algo.intervals import mean_reward
from postrain.support.timing import Metrics
from postrain.tasks.data.prompts import Prompts
from postrain.tasks.summary import Group, rewards_of, summarize

_RENAMED = {"length/mean": "length", "length/truncated": "truncated", "length/turns": "turns"}
_KEPT = ("rewards/", "tools/")


def _of_set(prefix: str, groups: Sequence[Group], keys: Sequence[bytes]) -> Metrics:
    """Returns a set's metrics. If none of its samples has a reward, those are the counts alone."""
    metrics = {"prompts": len(groups), "failed": sum(bool(episode.failure) for group in groups for episode in group)}
    if not (
        scored := [(rewards, key) for group, key in zip(groups, keys, strict=True) if (rewards := rewards_of(group))]
    ):
        return {f"{prefix}/{name}": value for name, value in metrics.items()}
    summary = summarize(groups)
    interval = mean_reward(*zip(*scored, strict=True))
    named: Metrics = {"reward": summary["reward/mean"], "reward_low": interval.low, "reward_high": interval.high}
    named |= {name: summary[key] for key, name in _RENAMED.items()}
    named |= {key: value for key, value in summary.items() if key.startswith(_KEPT)}
    return {f"{prefix}/{name}": value for name, value in (named | metrics).items()}


def eval_metrics(prompts: Prompts, groups: Sequence[Group]) -> Metrics:
    """Returns `eval/*` and `eval/SET/*` from a scored group for each held-out prompt."""
    keys = prompts.held_out_keys.keys
    metrics = _of_set("eval", groups, keys)
    for name in dict.fromkeys(prompts.held_out_sets):
        members = [index for index, own in enumerate(prompts.held_out_sets) if own == name]
        metrics |= _of_set(f"eval/{name}", [groups[i] for i in members], [keys[i] for i in members])
    return metrics
