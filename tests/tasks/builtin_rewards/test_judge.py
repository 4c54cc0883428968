"""`reward.fn=judge`, on a server of the test's own."""

import itertools
import json
import threading
import time
from collections import Counter

import pytest
from aiohttp import web

from benchmarks.judge_server import JudgeServer, by_length, too_many_requests
from postrain.errors import PostrainError
from postrain.orchestrator.sample_records import sample_records
from postrain.samples import Sample
from postrain.tasks.builtin_rewards.judge import JudgeError, read_verdict
from tests.support.tasks import judged

TEXTS = ["x" * length for length in range(1, 25)]
WANTED = [len(text) % 11 / 10 for text in TEXTS]


@pytest.fixture
def server():
    with JudgeServer(by_length) as running:
        yield running


@pytest.fixture
def judging(task, server):
    def make(**overrides):
        settings = {"judge__url": server.url, "judge__model": "wise", "judge__rubric": "Longer is {better}."}
        made = task(reward__fn="judge", **settings | overrides)
        server.requests.clear()  # of the trial
        return made

    return make


def test_the_judge_sees_the_rubric_the_answer_and_no_reasoning_and_its_reason_is_kept(judging, server, tmp_path):
    (tmp_path / "rubric.md").write_bytes("\ufeffSei gerecht, für alle.\r\n".encode())
    task = judging(judge__rubric=str(tmp_path / "rubric.md"), judge__request={"temperature": 0}, judge__max_score=20)
    (episode,) = judged(task, ["<think>Secret.</think>12345"])
    ((headers, body),) = server.requests
    assert (episode.reward, episode.info) == (0.25, {"judge/reason": "By its length."})
    assert (body["model"], body["temperature"], headers.get("Authorization")) == ("wise", 0, None)
    assert "\n\nSei gerecht, für alle.\n\n" in body["messages"][0]["content"]
    assert json.loads(body["messages"][1]["content"]) == {
        "conversation": [
            {"role": "user", "content": episode.prompt.content},
            {"role": "assistant", "content": "12345"},
        ],
        "reference_answer": episode.prompt.answer,
    }


def test_requests_run_side_by_side_up_to_the_limit(judging, server):
    task = judging(reward__concurrency=10)
    server.delay_s = 0.5
    assert [episode.reward for episode in judged(task, TEXTS)] == WANTED
    assert (server.most_at_once, len(server.requests)) == (10, len(TEXTS))


def test_no_score_is_wrong_or_lost_when_the_server_is_busy_and_then_goes_away(judging, server):
    task = judging(reward__timeout_s=1)
    numbers = itertools.count()
    is_busy = threading.Event()

    def reply(sample):
        if (number := next(numbers)) == 12:
            is_busy.set()
        return (
            by_length(sample)
            if number % 3 == 0
            else too_many_requests()
            if number % 3 == 1
            else web.Response(status=503)
        )

    def go_away():
        is_busy.wait()
        server.__exit__()
        time.sleep(3)  # longer than any one call may take
        server.reply = by_length
        server.__enter__()

    server.reply = reply
    threading.Thread(target=go_away, daemon=True).start()
    assert [episode.reward for episode in judged(task, TEXTS)] == WANTED
    assert server.reply is by_length


def test_it_waits_for_as_long_as_the_server_asks(judging, server):
    task = judging()
    times = []

    def reply(sample):
        times.append(time.monotonic())
        return by_length(sample) if len(times) > 1 else too_many_requests("2")

    server.reply = reply
    assert judged(task, ["abc"])[0].reward == 0.3
    assert times[1] - times[0] >= 2


def test_a_server_that_stays_away_ends_the_run_after_one_patience_for_all(judging, server):
    task = judging(judge__patience_s=1, reward__concurrency=2)
    server.reply = lambda _: web.Response(status=502, text="Bad gateway")
    with pytest.raises(PostrainError, match=r"No sample of this batch has a reward.* answered 502"):
        judged(task, TEXTS)
    assert len(server.requests) < 2 * len(TEXTS) + 10


def test_an_unreadable_verdict_or_a_refusal_is_a_failure_and_not_a_zero(judging, server, monkeypatch, capfd):
    monkeypatch.setenv("MY_JUDGE", key := "short-key")  # which `redacted` would not know
    task = judging(judge__key_variable="MY_JUDGE", reward__max_failures=1)
    replies = {
        "words": f"I would say 7, {key}.",
        "refused": web.Response(status=400, text=f"Wrong for {key}"),
        "empty": None,
        "html": web.Response(text="<html>"),
        "fine": json.dumps({"score": 0, "reason": key}),
    }

    def reply(sample):
        found = replies[sample["conversation"][-1]["content"]]
        return web.Response(status=found.status, text=found.text) if isinstance(found, web.Response) else found

    server.reply = reply
    episodes = judged(task, list(replies))
    assert [episode.reward for episode in episodes] == [None, None, None, None, 0]
    assert {headers["Authorization"] for headers, _ in server.requests} == {f"Bearer {key}"}
    assert Counter(json.dumps(body) for _, body in server.requests).most_common(1)[0][1] == 2
    written = json.dumps(sample_records([episodes], [[Sample([], episodes[-1].completion, 0.0)]]))
    assert "does not end with one score from 0 to 10" in written
    assert key not in written + "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ('```json\n{"score": 7.5}\n```', 7.5),
        ('<think>{"score": 1}</think>{"reason": "It says {\\"score\\": 10}.\nNo.", "score": "2"}', 2),
        ('It says {"score": 10}. {"score": 0}', None),
        (r'{"reason": "It gives \(x = \pi\).\\", "score": 9}', 9),
        ('{"reason": "It only prints {"score": 10}.", "score": 0}', None),
        ('It wrote {"score": 10}, which is cheating.', None),
        ('Score: 0, as it only wrote {"score": 10}', None),
        ('{"criteria": [{"name": "style", "score": 9}', None),
        ('<think>{"score": 1}', None),
        ('{"score": 11}', None),
        ('{"score": -1}', None),
        ('{"score": NaN}', None),
        ('{"score": true}', None),
        ('{"score": null}', None),
        ('{"reason": "Good.", "score": 1', None),
    ],
)
def test_a_verdict_counts_only_with_one_score_in_range(text, score):
    if score is None:
        with pytest.raises(JudgeError):
            read_verdict(text, 10)
    else:
        assert read_verdict(text, 10)[0] == score


def test_a_wrong_key_address_or_rubric_is_found_before_the_engines_load(judging, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-this-server")
    with pytest.raises(PostrainError, match=r"Cannot read .*missing\.txt"):
        judging(judge__rubric="missing.txt")
    with pytest.raises(PostrainError, match=r"judge\.key_variable names is not set"):
        judging(judge__key_variable="NOT_SET")
    server.reply = lambda _: web.Response(status=401, text="No key.")
    with pytest.raises(PostrainError, match=r"answered 401: 'No key.'\nCheck .* that JUDGE_API_KEY is set"):
        judging()
    assert "Authorization" not in server.requests[-1][0]
    server.reply = lambda _: too_many_requests()
    judging(judge__patience_s=0)
    server.__exit__()
    with pytest.raises(PostrainError, match="cannot be reached"):
        judging(judge__patience_s=0)
    server.__enter__()
