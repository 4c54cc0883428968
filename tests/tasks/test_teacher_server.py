"""The client of a vLLM server that teaches."""

import json
from itertools import accumulate

import pytest

from postrain.config import TeacherConfig
from postrain.errors import PostrainError
from postrain.models.tiny import write_tokenizer
from postrain.samples import Completion, Sample
from postrain.tasks.chat.tokenizer import Tokenizer
from postrain.tasks.teacher_server import TeacherServer
from tests.support.teacher_server import teacher_server

SAMPLE = Sample([1, 2], Completion([4, 8, 16, 32], [], "stop", 0, mask=[1, 1, 0, 1], replaced={1: 64}), 0.0)


def by_the_sum_so_far(ids):
    return [-float(total) for total in accumulate(ids)][1:]


@pytest.fixture
def connect(tmp_path):
    write_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path, {})
    return lambda server, **settings: TeacherServer(TeacherConfig(url=server.url, **settings), tokenizer, 100)


def test_each_sampled_token_gets_its_logprob_after_its_own_context_through_an_outage(connect, tmp_path):
    with teacher_server(tmp_path, by_the_sum_so_far) as server:
        teacher = connect(server)
        server.failures += [429, 503, 500]
        assert teacher.logprobs([SAMPLE] * 20) == [[-7, -71, -63]] * 20


def test_a_vocabulary_in_which_two_tokens_have_changed_places_is_refused(connect, tmp_path):
    file = json.loads((path := tmp_path / "tokenizer.json").read_text())
    vocabulary = file["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    path.write_text(json.dumps(file))
    with (
        teacher_server(tmp_path, by_the_sum_so_far) as server,
        pytest.raises(PostrainError, match="another vocabulary"),
    ):
        connect(server)


def test_a_short_context_a_wrong_name_and_a_server_that_stays_away_are_named(connect, tmp_path):
    with teacher_server(tmp_path, by_the_sum_so_far, max_model_len=100) as server:
        with pytest.raises(PostrainError, match="--max-model-len 101"):
            connect(server)
        with pytest.raises(PostrainError, match="Did you mean wise"):
            connect(server, model="wiser")
    with pytest.raises(PostrainError, match="cannot be reached"):
        connect(server, patience_s=0)


def test_the_key_is_sent_and_never_shown(connect, tmp_path, monkeypatch):
    monkeypatch.setenv("TEACHER_API_KEY", "short")
    with teacher_server(tmp_path, by_the_sum_so_far) as server:
        server.failures.append(401)
        with pytest.raises(PostrainError, match=r"401.*Bearer <hidden>"):
            connect(server)
    assert server.keys == {"Bearer short"}
