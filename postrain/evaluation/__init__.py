"""Scores a base model or a trained adapter on the held-out prompts, or compares two. It starts no trainer."""

from contextlib import closing
from pathlib import Path
from typing import Any

from postrain.config import Config
from postrain.evaluation.estimates import by_set, changed_prompts, difference
from postrain.evaluation.evaluator import Evaluator
from postrain.evaluation.settings import config_of_run
from postrain.evaluation.text import as_text
from postrain.session import Session

__all__ = ["as_text", "compare", "config_of_run", "evaluate"]


def evaluate(session: Session, config: Config, samples: int | None, threshold: float) -> dict[str, Any]:
    """Returns the held-out reward and pass@k of the adapter that `lora.init_from` names, or else of the base.

        with Session() as session:
            result = evaluate(session, config_of_run(Path("runs/mine"), []), samples=8, threshold=1.0)
        result["estimates"]["pass@8"]  # {"value": ..., "low": ..., "high": ...}, a 95% interval

    Each prompt gets `samples` samples, or `rollout.group_size` for None. One passes if its reward reaches `threshold`.
    """
    with closing(Evaluator(session, config, samples, threshold)) as evaluator:
        return evaluator.score(evaluator.own_policy)[0]


def compare(
    session: Session, config: Config, against: Path | None, samples: int | None, threshold: float
) -> dict[str, Any]:
    """Does what `evaluate` does, and the same for another policy on the same prompts and seeds.

        result = compare(session, config_of_run(Path("runs/mine"), []), None, samples=8, threshold=1.0)
        result["difference"]  # of the mean rewards, with a paired 95% interval

    `against` is a run, a checkpoint or an adapter's folder, or None for the base.
    """
    with closing(Evaluator(session, config, samples, threshold)) as evaluator:
        other_policy = evaluator.policy_at(against)
        result, rows = evaluator.score(evaluator.own_policy)
        other_result, others = evaluator.score(other_policy)
    other_sets = by_set(others)
    return result | {
        "against": other_result,
        "difference": difference(rows, others),
        "set_differences": {name: difference(own, other_sets[name]) for name, own in by_set(rows).items()},
        "changed": changed_prompts(rows, others),
    }
