"""Joins the model's turns, and what came between them, into one sequence of tokens. Nothing is tokenized again."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from postrain.samples import Completion

NO_TURNS = Completion([], [], "stop", -1, mask=[])


class TokenSequence(NamedTuple):
    """Tokens of which each was sampled, or appended, after all those before it. The trainer gets it as one sample."""

    prompt_ids: list[int]
    completion: Completion


def continued(before: Completion, rest: Completion) -> Completion:
    """Appends tokens that the model has sampled after `before`, which keeps its logprobs, routes and versions."""
    routes = rest.routes
    if routes is not None and before.routes is not None:
        routes = np.concatenate([before.routes[:], routes[len(before.routes) :]])
    versions = before.token_versions + rest.token_versions
    return replace(
        rest,
        ids=before.ids + rest.ids,
        logprobs=before.logprobs + rest.logprobs,
        policy_version=min(versions, default=rest.policy_version),
        routes=routes,
        versions=versions if len(set(versions)) > 1 else None,
    )


def with_turn(before: Completion, turn: Completion) -> Completion:
    """Appends a turn that the model has sampled after `before`."""
    mask = [*(before.mask or ()), *[True] * len(turn.ids)]
    return replace(continued(before, turn), mask=mask, replaced=before.replaced)


def with_reply(before: Completion, ids: list[int]) -> Completion:
    """Appends the tokens that lead from the model's last turn to its next, as context.

    If that turn has a stop token, `ids` begin in its place. Where the template has another token there, that is the
    context, and the sampled one stays the label. The routes end just before it, and the next turn brings its own.
    """
    kept = before.ids[:-1] if before.finish_reason == "stop" else before.ids
    joined = kept + ids
    last = len(before.ids) - 1
    return replace(
        before,
        ids=joined,
        mask=[*(before.mask or ()), *[False] * (len(joined) - len(before.ids))],
        replaced=before.replaced | ({} if joined[last] == before.ids[last] else {last: before.ids[last]}),
    )
