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


def with_turn(before: Completion, turn: Completion) -> Completion:
    """Appends a turn that the model has sampled after `before`."""
    routes = turn.routes
    if routes is not None and before.routes is not None:  # earlier tokens keep the experts that sampled them
        routes = np.concatenate([before.routes[:], routes[len(before.routes) :]])
    return replace(
        turn,
        ids=before.ids + turn.ids,
        logprobs=before.logprobs + turn.logprobs,
        routes=routes,
        mask=[*(before.mask or ()), *[True] * len(turn.ids)],
        replaced=before.replaced,
    )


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
