"""Rewards, as users write them."""

import os
import signal
import socket
import threading
import time

import pytest

from postrain.errors import PostrainError
from postrain.samples import Completion
from postrain.signals import Interrupted, StopRequested, caught
from postrain.tasks.builtin_rewards.functions import gym_scorer, math, regex
from postrain.tasks.summary import summarize
from tests.support.tasks import answer, judged

MOODY = """
import os, time
def one(text):
    faults = {"raise": lambda: 1 / 0, "hang": lambda: time.sleep(60), "die": lambda: os._exit(3)}
    return float("nan") if text == "nan" else faults.get(text, os.getpid)()
def score(completions, **kwargs):
    return [one(text) for text in completions]
"""


def first_answer(task):
    return task.prompts.draw(0, 1).prompts[0].answer


def test_every_end_of_sequence_id_stops_and_is_no_part_of_the_text(task):
    made = task()
    assert made.tokenizer.stop_ids == (256, 257, 258)
    completions = [answer(made, str(first_answer(made)), [stop]) for stop in made.tokenizer.stop_ids]
    assert [episode.reward for episode in judged(made, [*completions, "99"])] == [1, 1, 1, 0]


def test_sampled_ids_are_kept_where_the_text_would_tokenize_otherwise(task):
    made = task()
    half = made.tokenizer.encode("一")[:1]  # a third of a character, which decodes to U+FFFD
    (episode,) = judged(made, [Completion(half, [-1.0], "length", 0)])
    assert made.tokenizer.encode(episode.text) != half == episode.completion.ids


def test_trls_and_verls_forms_sync_or_async_add_up_by_weight(task, tmp_path):
    source = """
async def score(prompts, completions, completion_ids, answer, **kwargs):
    assert prompts[0][0]["role"] == "user" and completions == [[{"role": "assistant", "content": "ab"}]]
    return [answer[0] + len(completion_ids[0]) / 10]
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": ground_truth, "length": len(solution_str), "note": data_source}
def elsewhere(completions):
    return [None]
"""
    names = [f"{tmp_path}/mine.py:{name}" for name in ("score", "compute_score", "elsewhere")]
    made = task(data__chat=True, reward=source, reward__fn=names, reward__weights=[2, -1, 5])
    (episode,) = judged(made, ["ab"])
    right = first_answer(made)
    assert episode.reward == pytest.approx(right + 0.6)
    logged = {key: value for key, value in summarize([[episode]]).items() if key.startswith("rewards/")}
    assert logged == {"rewards/score": right + 0.3, "rewards/compute_score": right, "rewards/compute_score/length": 2}


def test_a_function_that_raises_hangs_dies_or_gives_nan_costs_that_sample_and_in_the_end_the_run(task):
    made = task(reward=MOODY, reward__timeout_s=1.0)
    episodes = judged(made, ["fine", "raise", "hang", "die", "nan", "fine"])
    causes = ("ZeroDivisionError: division by zero (", "took more than 1 seconds", "with status 3", "returned nan")
    assert all(cause in each.failure and each.reward is None for cause, each in zip(causes, episodes[1:], strict=False))
    assert {episodes[0].reward, episodes[-1].reward}.isdisjoint({None, os.getpid()})
    assert summarize([episodes])["reward/failed"] == 4
    judged(made, ["fine", "nan"])
    with pytest.raises(PostrainError, match=r"3 batches in a row.*returned nan.*rows.jsonl, line \d"):
        judged(made, ["fine", "nan"])
    with pytest.raises(PostrainError, match=r"No sample of this batch.*mine.py, line 4"):
        judged(made, ["raise"])


def test_groups_are_scored_at_the_same_time(task, tmp_path):
    source = f"""
import pathlib, time
def score(completions):
    pathlib.Path("{tmp_path}", completions[0] + ".here").touch()
    while len(list(pathlib.Path("{tmp_path}").glob("*.here"))) < 2:
        time.sleep(0.01)
    return [1, 1]
"""
    assert [each.reward for each in judged(task(reward=source), "aabb", group_size=2)] == [1] * 4


def test_functions_run_at_the_same_time(task, tmp_path):
    source = f"""
import os, pathlib, time
def score(completions):
    pathlib.Path("{tmp_path}", f"{{os.getpid()}}.here").touch()
    while len(list(pathlib.Path("{tmp_path}").glob("*.here"))) < 2:
        time.sleep(0.01)
    return [1]
"""
    made = task(reward=source, reward__fn=[f"{tmp_path}/mine.py:score"] * 2, reward__timeout_s=10.0)
    warnings = []
    assert judged(made, "a", warn=warnings.append)[0].reward == 2
    assert warnings == []


def test_a_function_that_ends_the_run_does_not_wait_for_the_others(task, tmp_path):
    source = "import os, time\ndef slow(completions): time.sleep(600)\ndef crash(completions): os._exit(3)"
    made = task(reward=source, reward__fn=[f"{tmp_path}/mine.py:{name}" for name in ("slow", "crash")])
    with pytest.raises(PostrainError, match="crash ended its process"):
        judged(made, "a")


def test_the_threads_of_a_batch_do_not_grow_with_its_samples(task, monkeypatch):
    made = task(reward="def score(solution_str): return 1", reward__workers=1)
    started = []
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(start(thread)))
    assert [each.reward for each in judged(made, "a" * 32)] == [1] * 32
    assert len(started) < 8


def test_the_math_reward_compares_values_after_the_reasoning():
    completions = [r"So \boxed{0.5}", r"So \boxed{2}", r"\boxed{1/2}</think>It is \boxed{3}"]
    assert math(completions, [r"\frac{1}{2}"] * 3) == [1, 0, 0]
    assert math(completions[:1] * 2, ["0.5"] * 2, truncated=[True, False]) == [0, 1]
    worked = "It costs $5 * 425 = $2,125, so the answer is 2125.\n#### "
    assert math([worked + "2,125", worked + "2,126", "2125"], [worked + "2,125"] * 3) == [1, 0, 1]


def test_the_regex_reward_takes_the_last_match():
    assert regex(["<a>1</a> <a> 2 </a>", "<a>2</a><a>1</a>", "2"], [2] * 3, "<a>(.*?)</a>") == [1, 0, 0]
    assert regex(["<a>\n</a>", "<a>"], [None] * 2, "<a>.*</a>") == [1, 0]


def test_reasoning_gym_scores_its_own_task(task):
    made = task(data__train="reasoning_gym:chain_sum", reward__fn="reasoning_gym", eval__size=0)
    assert [each.reward for each in judged(made, [f"So <answer>{first_answer(made)}</answer>", "no"])] == [1, 0]


def test_the_models_text_is_never_run(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    assert math([code, f"${code}$", f"\\boxed{{{code}}}", f"#### {code}"], ["1"] * 4) == [0] * 4
    assert not any(tmp_path.iterdir())
    for name in ("n_queens", "countdown", "polynomial_multiplication"):
        with pytest.raises(PostrainError, match="as code"):
            gym_scorer(name)


def test_an_answer_that_a_reward_could_never_match_is_refused(task):
    with pytest.raises(PostrainError, match="line 1 has no answer"):
        task('{"prompt": "a", "target": 1}', reward="def score(solution_str, ground_truth): return 0")
    with pytest.raises(PostrainError, match="needs one answer"):
        task('{"prompt": "a", "answer": ["5"]}')
    assert judged(task('{"prompt": "a", "answer": 18.0}'), ["18"])[0].reward == 1


def test_a_reward_can_terminate_a_process_that_it_has_forked(task):
    source = """
import multiprocessing, time
def score(completions):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    child.start(), time.sleep(0.2), child.terminate(), child.join()
    return [child.exitcode]
"""
    assert judged(task(reward=source), ["a"])[0].reward == -signal.SIGTERM


def test_a_frozen_worker_is_replaced_also_when_the_message_fills_its_pipe(task):
    made = task(reward=MOODY, reward__timeout_s=1.0)
    os.kill(first := int(judged(made, ["a"])[0].reward), signal.SIGSTOP)
    long = Completion([65] * 10**6, [], "length", 0)
    assert judged(made, [long, "a"])[1].reward not in (first, None)


def test_a_default_timeout_for_sockets_does_not_reach_the_workers_pipes(task):
    socket.setdefaulttimeout(30)  # as an environment's file may do
    try:
        made = task(reward="def score(completions): return [{'score': 1, 'log': 'x' * 10**7}]")
        assert judged(made, "a")[0].reward == 1
    finally:
        socket.setdefaulttimeout(None)


def test_a_signal_does_not_wait_for_a_reward(task):
    made = task(reward=MOODY)
    with pytest.raises(Interrupted) as stop, caught(defer=True):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
        judged(made, ["hang"])
    assert isinstance(stop.value.__cause__, StopRequested)


NOTES_ITS_IMPORTS = """
import os, pathlib
here = pathlib.Path(__file__).parent
is_broken = (here / "broken").exists()
(here / f"imported.{os.getpid()}").touch()
assert not is_broken
def score(completions, **kwargs):
    return [os.getpid()] * len(completions)
"""


@pytest.mark.parametrize("fails_at_first", [False, True])
def test_workers_can_start_before_they_are_called(task, tmp_path, fails_at_first):
    made = task(reward=NOTES_ITS_IMPORTS, reward__workers=4, rollout__prompts_per_step=3)
    if fails_at_first:
        (tmp_path / "broken").touch()
    made.reward.start_workers()
    deadline = time.monotonic() + 60
    while len(started := list(tmp_path.glob("imported.*"))) < 3:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    (tmp_path / "broken").unlink(missing_ok=True)
    (episode,) = judged(made, ["text"])
    assert fails_at_first or tmp_path / f"imported.{episode.reward:.0f}" in started
    assert episode.reward > 0
    made.close()
