"""Rows and completions for the tests of data and rewards."""

import json
from itertools import batched

from postrain.samples import Completion
from postrain.tasks.scoring.arguments import trainer_state

ROWS = [{"prompt": f"Wie viel ist {i} + 一?", "answer": i + 1} for i in range(5)]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def ids(task, position=0, count=5):
    return [prompt.ids for prompt in task.prompts.draw(position, count).prompts]


def answer(task, text, end=()):
    return Completion([*task.tokenizer.encode(text), *end], [], "stop" if end else "length", 0)


def episodes_of(task, completions):
    """Of the first prompt. A completion may be given as text."""
    completions = [answer(task, each, [256]) if isinstance(each, str) else each for each in completions]
    return [task.single_turn(task.prompts.draw(0, 1).prompts[0], completion) for completion in completions]


def score(task, episodes, group_size, state=None, training=True, warn=print):
    groups = list(batched(episodes, group_size))
    with task.reward.scoring(len(groups), state or trainer_state(task.config, 0), training, warn) as scoring:
        for index, group in enumerate(groups):
            scoring.add_group(index, group)
        return [episode for group in scoring.finish() for episode in group]


def judged(task, completions, group_size=8, **options):
    return score(task, episodes_of(task, completions), group_size, **options)
