"""The calls of an async reward function run side by side, and one that goes wrong costs no other."""

import psutil
import pytest

from tests.support.tasks import judged

COUNTING = """
import asyncio
under_way = 0

async def count():
    global under_way
    under_way += 1
    seen = under_way
    await asyncio.sleep(1)
    under_way -= 1
    return seen

async def score(solution_str):
    return await count()

async def of_group(completions):
    return [await count()] * len(completions)
"""
FAULTY = """
import asyncio, os, sys, time

async def score(solution_str):
    await asyncio.sleep(0.3)
    if solution_str == "wait":
        await asyncio.sleep(1000)
    if solution_str == "block":
        time.sleep(1000)
    if solution_str == "die":
        os._exit(3)
    if solution_str == "cancel":
        raise asyncio.CancelledError
    return float(solution_str)
"""


@pytest.mark.parametrize("name", ["score", "of_group"])
def test_as_many_calls_are_under_way_as_reward_concurrency_allows(task, tmp_path, name):
    made = task(reward=COUNTING, reward__fn=f"{tmp_path}/mine.py:{name}", reward__workers=1, reward__concurrency=12)
    group_size = 2 if name == "of_group" else 8
    assert max(episode.reward for episode in judged(made, ["a"] * 32, group_size)) == 12


@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        ("wait", "took more than 1 seconds"),
        ("block", "took more than 1 seconds"),
        ("die", "status 3"),
        ("cancel", "CancelledError"),
    ],
)
def test_a_call_that_hangs_blocks_or_dies_fails_alone(task, fault, failure):
    made = task(reward=FAULTY, reward__workers=2, reward__timeout_s=1)
    episodes = judged(made, ["1", "2", fault, "4", "5", "6"], warn=lambda _: None)
    assert [episode.reward for episode in episodes] == [1, 2, None, 4, 5, 6]
    assert failure in episodes[2].failure


def test_a_function_that_holds_up_the_others_is_reported_and_can_have_processes_to_itself(task, capfd):
    source = """
import asyncio, time
async def score(solution_str):
    began = time.monotonic()
    await asyncio.sleep(0.3)
    if solution_str == "block":
        time.sleep(2.5)
    await asyncio.sleep(0.3)
    return float(time.monotonic() - began < 2)
"""
    assert [each.reward for each in judged(task(reward=source, reward__workers=1), ["block", "a"])] == [0, 0]
    assert "kept 2 calls waiting for" in capfd.readouterr().err
    alone = task(reward=source, reward__workers=2, reward__concurrency=2)
    assert [each.reward for each in judged(alone, ["block", "a"])] == [0, 1]


def test_closing_ends_every_worker(task):
    before = set(psutil.Process().children())
    made = task(reward=FAULTY, reward__workers=2)
    judged(made, ["1"] * 4)
    assert len(set(psutil.Process().children()) - before) == 3
    made.close()
    assert not set(psutil.Process().children()) - before


def test_what_a_function_returns_beside_numbers_keeps_its_form(task):
    source = """
import datetime
def score(solution_str):
    tests = [{"name": "a", "passed": True}]
    return {"score": 1, "tests": tests, "day": datetime.date(2020, 1, 2), "odd": [float("nan")], "runs": 2}
"""
    (episode,) = judged(task(reward=source), ["a"])
    assert episode.parts == {"score": 1, "score/runs": 2}
    assert episode.info == {
        "score/tests": [{"name": "a", "passed": True}],
        "score/day": "2020-01-02",
        "score/odd": "[nan]",
    }
