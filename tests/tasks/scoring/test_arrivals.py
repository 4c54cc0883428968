"""Groups are scored as they end, and the order in which they end changes no reward."""

import time

import pytest

from postrain.tasks.scoring.arguments import trainer_state
from tests.support.tasks import episodes_of

MARK = "from pathlib import Path\ndef mark(text): Path(__file__).with_name(f'saw {text}').touch()\n"
GROUP = "def score(completions):\n    mark(completions[0])\n    return [float(text) for text in completions]\n"
FORMS = {
    "trl": GROUP,
    "independent": f"{GROUP}score.independent = True",
    "whole groups": f"{GROUP}score.independent = False",
    "verl": "def score(solution_str, **_):\n    mark(solution_str)\n    return float(solution_str)",
}


def scoring_of(task, groups):
    return task.reward.scoring(groups, trainer_state(task.config, 0), training=True, warn=print)


@pytest.mark.parametrize("form", FORMS)
def test_a_group_is_scored_before_the_next_has_ended_and_keeps_its_place(task, tmp_path, form):
    made = task(reward=MARK + FORMS[form])
    with scoring_of(made, 3) as scoring:
        for index in (2, 0, 1):
            scoring.add_group(index, episodes_of(made, [f"{index}0", f"{index}1"]))
            deadline = time.monotonic() + 30
            while not (tmp_path / f"saw {index}0").exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)
        groups = scoring.finish()
    assert [[episode.reward for episode in group] for group in groups] == [[0, 1], [10, 11], [20, 21]]


def test_a_batch_that_is_given_up_waits_for_no_reward_and_leaves_the_next_its_workers(task):
    made = task(reward="import time\ndef score(completions): return [time.sleep(float(completions[0])) or 1]")
    with scoring_of(made, 2) as scoring:
        scoring.add_group(0, episodes_of(made, ["3600"]))
    with scoring_of(made, 1) as scoring:
        scoring.add_group(0, episodes_of(made, ["0"]))
        assert scoring.finish()[0][0].reward == 1
