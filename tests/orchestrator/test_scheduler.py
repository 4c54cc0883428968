"""Episodes as coroutines, on replicas that end one request in each call."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from postrain.cluster.faults import ActorLost
from postrain.orchestrator.episode_pool import sample_episodes
from postrain.samples import Completion, Decoding
from postrain.signals import StopRequested

DECODING = Decoding(1.0, 1.0, 8, ())


class Replica:
    """Ends the newest request first. A completion is its request's seed."""

    def __init__(self, before_call=lambda: None):
        self.calls = []
        self.before_call = before_call
        self._running = []

    def clear(self, _check_stop):
        self.calls.append("clear")

    def generate(self, new, _steps, _check_stop):
        self.before_call()
        self.calls.append([request.seed for request, _ in new.values()])
        self._running += [(number, request) for number, (request, _) in new.items()]
        number, request = self._running.pop()
        return {number: Completion([request.seed], [0.0], "stop", 0)}


async def one_turn(policy, prompt, seed):
    return (await policy.sample(prompt.ids, DECODING, seed)).ids[0]


def groups_of(count, size=2):
    return [(SimpleNamespace(ids=[i]), range(10 * i, 10 * i + size)) for i in range(count)]


def run(replicas, groups, episode=one_turn, check_stop=lambda: None, dp=1, **limits):
    ended = {}
    sample_episodes(replicas, episode, groups, ended.__setitem__, check_stop, dp, **limits)
    return ended


def test_requests_that_are_ready_together_go_to_their_groups_replica_together_and_in_order():
    replicas = [Replica(), Replica()]
    ended = run(replicas, groups_of(3))
    assert replicas[0].calls == ["clear", [0, 1, 20, 21], [], [], []]
    assert replicas[1].calls == ["clear", [10, 11], []]
    assert ended == {0: [0, 1], 1: [10, 11], 2: [20, 21]}


def test_a_replicas_groups_go_to_its_ranks_in_turn_and_all_turns_of_a_group_to_the_same():
    numbers = {}

    class Numbering(Replica):
        def generate(self, new, *others):
            for request, _ in new.values():
                numbers.setdefault(request.prompt_ids[0], set()).add(request.group)
            return super().generate(new, *others)

    async def two_turns(*arguments):
        return [await one_turn(*arguments) for _ in range(2)]

    run([Numbering(), Numbering()], groups_of(7), two_turns, dp=3)
    assert numbers == {0: {0}, 1: {0}, 2: {1}, 3: {1}, 4: {2}, 5: {2}, 6: {0}}


def test_groups_that_fit_nowhere_go_whole_to_the_replica_that_has_room_first():
    fast = Replica()
    handed = threading.Event()
    slow = Replica(before_call=lambda: handed.wait(10) or pytest.fail("Groups were queued behind the slow replica."))
    ended = {}

    def on_group(index, group):
        ended[index] = group
        if len(ended) == 10:
            handed.set()

    sample_episodes([slow, fast], one_turn, groups_of(12), on_group, lambda: None, capacity=2)
    assert ended == {i: [10 * i, 10 * i + 1] for i in range(12)}
    assert slow.calls == ["clear", [0, 1, 20, 21], [], [], []]


@pytest.mark.parametrize("concurrency", [None, 3])
def test_groups_beyond_the_ranks_capacity_keep_their_rank_for_all_turns_and_need_not_sample(concurrency):
    ranks = {}

    class Noting(Replica):
        def generate(self, new, *others):
            for request, _ in new.values():
                ranks.setdefault(request.prompt_ids[0], set()).add((self, request.group))
            return super().generate(new, *others)

    async def turns(policy, prompt, seed):
        await asyncio.sleep(0.001 * (seed % 7))
        return [await one_turn(policy, prompt, seed) for _ in range(prompt.ids[0] % 3)]

    ended = run([Noting(), Noting()], groups_of(30), turns, dp=2, capacity=1, concurrency=concurrency)
    assert ended == {i: [[10 * i] * (i % 3), [10 * i + 1] * (i % 3)] for i in range(30)}
    assert len(ranks) == 20
    assert all(len(used) == 1 for used in ranks.values())


def test_episodes_that_wait_for_their_tools_leave_their_room_to_other_groups():
    everyone = asyncio.Barrier(20)

    async def meeting(policy, prompt, seed):
        await one_turn(policy, prompt, seed)
        await asyncio.wait_for(everyone.wait(), 10)
        return await one_turn(policy, prompt, seed)

    assert len(run([Replica(), Replica()], groups_of(10), meeting, capacity=2)) == 10


def test_a_group_is_handed_over_while_others_are_still_sampled():
    handed = threading.Event()
    replica = Replica(before_call=lambda: len(replica.calls) < 3 or handed.wait(10) or pytest.fail("It was held back."))
    order = []

    def on_group(index, _):
        order.append(index)
        handed.set()

    sample_episodes([replica], one_turn, groups_of(3), on_group, lambda: None)
    assert order == [2, 1, 0]


def test_an_episode_may_sample_several_times_at_once():
    async def best_of_two(policy, prompt, seed):
        return max(await asyncio.gather(*(one_turn(policy, prompt, 100 * i + seed) for i in range(2))))

    assert run([Replica()], groups_of(1), best_of_two) == {0: [100, 101]}


def test_sampling_works_for_a_caller_that_runs_an_event_loop_as_a_notebook_does():
    async def cell():
        return run([Replica()], groups_of(1))

    assert asyncio.run(cell()) == {0: [0, 1]}


def test_one_lost_replica_ends_the_batch_with_its_own_error():
    def die():
        raise ActorLost("rollout-1-0 died.", ["rollout-1-0"])

    async def waits_for_ever(policy, prompt, seed):
        await (one_turn(policy, prompt, seed) if prompt.ids[0] else asyncio.Event().wait())

    with pytest.raises(ActorLost, match="rollout-1-0 died"):
        run([Replica(), Replica(die)], groups_of(2), waits_for_ever)


def test_an_error_that_is_no_exception_ends_the_batch_too():
    class Panic(BaseException):
        pass

    async def panics(*_):
        raise Panic

    with pytest.raises(Panic):
        run([Replica()], groups_of(1), panics)


def test_a_stop_does_not_wait_for_episodes_that_are_with_their_environments():
    waiting = threading.Event()

    async def waits_for_ever(*_):
        waiting.set()
        await asyncio.Event().wait()

    def check_stop():
        if waiting.is_set():
            raise StopRequested

    with pytest.raises(StopRequested):
        run([Replica()], groups_of(1), waits_for_ever, check_stop)
