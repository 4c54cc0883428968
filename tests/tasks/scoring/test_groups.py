"""A reward counts only if it is the one that the user wrote: for the whole group, and under a limit for each call."""

from dataclasses import replace

import pytest

from postrain.errors import PostrainError
from postrain.tasks.summary import summarize
from tests.support.tasks import episodes_of, judged, score

FUNCTIONS = """
import random, time
from pathlib import Path
def size(text):
    if text == "bad":
        raise ValueError("unreadable")
    return len(text)
def rank(completions):
    sizes = list(map(size, completions))
    return [sum(other < mine for other in sizes) for mine in sizes]
def vote(completions):
    list(map(size, completions))
    return [completions.count(text) == max(map(completions.count, completions)) for text in completions]
def diversity(completions):
    return [size(text) + 1 / completions.count(text) for text in completions]
def above_mean(completions, answer):
    right = [size(text) > 0 and text == str(answer[0]) for text in completions]
    return [each - sum(right) / len(right) for each in right]
def length(completions):
    return [size(text) for text in completions]
def constant(completions):
    return [size(text) * 0 + 1 for text in completions]
def noisy(completions):
    return [size(text) + random.random() for text in completions]
def declared(completions):
    return noisy(completions)
declared.independent = True
def denied(completions):
    return length(completions)
denied.independent = False
def verl(solution_str, ground_truth):
    return size(solution_str)
def flaky_rank(completions):
    if not (mark := Path(__file__).with_name("failed")).exists():
        mark.touch()
        raise ConnectionError
    return rank(completions)
def slow_rank(completions):
    time.sleep(0.2 * (len(completions) == 4 and completions[0] == "slow") * 4)
    return rank(completions)
def slow_length(completions):
    time.sleep(0.2 * completions.count("slow"))
    return length(completions)
def slow_verl(solution_str):
    time.sleep(0.2)
    with Path(__file__).with_name("calls").open("a") as file:
        file.write(solution_str)
    return 1
def hang(completions):
    with Path(__file__).with_name("calls").open("a") as file:
        file.write("x")
    time.sleep(600)
"""


@pytest.fixture
def using(task, tmp_path):
    def make(*names, **overrides):
        functions = [f"{tmp_path}/mine.py:{name}" for name in names]
        defaults = {"reward__fn": functions, "reward__max_failures": 1.0, "reward__workers": 2}
        return task(reward=FUNCTIONS, **defaults | overrides)

    return make


def rewards(episodes):
    return [episode.reward for episode in episodes]


def test_a_call_that_fails_once_is_made_again_for_the_whole_group(using):
    assert rewards(judged(using("flaky_rank"), ["aaa", "a", "aa"])) == [2, 0, 1]


@pytest.mark.parametrize("loss", ["reward", "environment"])
def test_a_part_of_a_group_counts_only_for_functions_that_score_each_sample_alone(using, loss):
    alone = ["length", "constant", "declared", "verl"]
    made = using("rank", "vote", "diversity", "above_mean", "noisy", "denied", *alone)
    # Each has ties that make some function of the group look independent, and the other group is no help.
    for others in (["a", "bb", "ccc"], ["a", "a", "a"], ["a", "b", "c"], ["a"]):
        episodes = episodes_of(made, ["z"] * (len(others) + 1) + ["bad", *others])
        bad = len(others) + 1
        if loss == "environment":
            episodes[bad] = replace(episodes[bad], failure="It broke.")
        scored = score(made, episodes, bad)
        assert [len(each.parts) for each in scored[:bad]] == [10] * bad
        assert [list(each.parts) for each in scored[bad:]] == [[], *[alone] * len(others)]
        assert [each.parts["length"] for each in scored[bad + 1 :]] == list(map(len, others))
        assert summarize([scored[:bad], scored[bad:]])["reward/failed"] == bad
        assert "rank.independent = True" in scored[-1].failure


def test_a_group_that_is_too_slow_is_split_only_for_a_function_that_scores_each_sample_alone(using):
    texts = ["slow", "slow", "slow", "a", "a", "bb", "ccc", "dddd"]
    scored = judged(using("slow_rank", "slow_length", reward__timeout_s=0.5), texts, group_size=4)
    assert rewards(scored) == [None] * 4 + [1, 3, 5, 7]
    assert [each.parts for each in scored[:4]] == [{"slow_length": len(text)} for text in texts[:4]]
    assert "took more than 0.5 seconds" in scored[0].failure


def test_the_limit_in_verls_form_is_for_one_sample(using, tmp_path):
    assert rewards(judged(using("slow_verl", reward__timeout_s=1.0), "abcdefgh")) == [1] * 8
    assert sorted((tmp_path / "calls").read_text()) == list("abcdefgh")


def test_a_function_that_always_hangs_is_reported_at_once_and_ends_the_run_after_a_few_calls(using, tmp_path, capsys):
    made = using("hang", reward__timeout_s=0.2, reward__max_failures=0.1)
    with pytest.raises(PostrainError, match=r"(?s)took more than 0.2 seconds.*Raise reward.timeout_s"):
        judged(made, "a" * 24, group_size=4)
    assert len((tmp_path / "calls").read_text()) <= 8
    assert "mine.py:hang took more than 0.2 seconds" in capsys.readouterr().out


def test_a_weighted_sum_that_overflows_is_a_failure(using):
    scored = judged(using("length", reward__weights=[1e308]), ["a", "aa"])
    assert rewards(scored) == [1e308, None]
    assert "reward.weights" in scored[1].failure
