"""A replica whose calls all return can still hang."""

from types import SimpleNamespace

import pytest

from postrain.cluster import samplers
from postrain.cluster.faults import ActorLost
from postrain.cluster.waiting import Wait


@pytest.fixture
def decode(monkeypatch):
    """Makes one call that takes so many seconds, on a replica with a limit of 100."""
    actor = SimpleNamespace(name="rollout-0-0", log="log", handle=SimpleNamespace(call=SimpleNamespace(remote=print)))
    replica = samplers.Replica(SimpleNamespace(replicas=[[actor]], wait=Wait([actor], 100, 10)), 0)

    def call(seconds, ended=()):
        monkeypatch.setattr(samplers, "time", SimpleNamespace(monotonic=iter([0, seconds]).__next__))
        monkeypatch.setattr(Wait, "finish", lambda *_: [dict(ended)])
        replica.generate({}, 64, lambda: None)

    return call


def test_a_replica_that_completes_nothing_within_the_limit_is_lost(decode):
    for ended in [()] * 9 + [{0: "a completion"}] + [()] * 9:
        decode(10, ended)
    with pytest.raises(ActorLost, match=r"rollout-0-0 did not finish generate within cluster\.timeout_s=100"):
        decode(10)


def test_a_long_suspension_counts_for_a_quarter_of_the_limit(decode):
    decode(5000)
    for _ in range(7):
        decode(10)
    with pytest.raises(ActorLost):
        decode(10)
