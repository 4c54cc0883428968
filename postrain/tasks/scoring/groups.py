"""Gets one function's rewards for a batch's groups, and decides what counts of a group that it could not score whole.

A function may compare the samples of a group, by rank, diversity or vote. Its values for a part of the group are then
not the reward that the user wrote. They count only if the function is independent: it scores each sample alone.
The evidence for that comes from the batch at hand, so that a resumed run decides as the first did.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from postrain.tasks.episode import Episode
from postrain.tasks.scoring.arrivals import ArrivingGroups, survivors
from postrain.tasks.scoring.calls import Caller, failure_of
from postrain.tasks.scoring.function import Outcome
from postrain.tasks.summary import Group
from postrain.tasks.workers.pool import Call, Reply

_NEXT_DIGIT = str.maketrans("0123456789", "1234567890")
_PARTIAL = "a part of a group counts only if it scores each sample alone"


def score_groups(caller: Caller, arriving: ArrivingGroups) -> list[list[Outcome]]:
    """Returns an outcome for each episode that has not failed already, by group.

    A group's first call is made when it arrives. Retries and tests of independence wait for the whole batch, so the
    order of arrival decides nothing.
    """
    signature = caller.binding.signature
    if signature.independent is False:
        return _whole_or_nothing(caller, arriving)
    if signature.takes_one_sample:
        return _one_by_one(caller, arriving)

    if signature.independent:
        joint = _call(caller, ((i, survivors(group)) for i, group in arriving if survivors(group)), retry=False)
    else:
        joint = _call_whole(caller, arriving)
    groups = arriving.in_order()
    present = list(map(survivors, groups))
    scored = {i: reply.result for i, reply in joint.items() if isinstance(reply.result, list)}
    broken = [i for i in range(len(groups)) if i not in scored]
    evidence = _Evidence(caller)
    evidence.call_alone([episode for i in broken for episode in present[i]])
    varied = [groups[i] for i, outcomes in scored.items() if len(set(map(_score, outcomes))) > 1]
    doubt = None if signature.independent else evidence.doubt([present[i] for i in broken], varied[:1])
    for i in broken:
        scored[i] = [_first(evidence.alone(episode)) for episode in present[i]]
        if signature.independent:
            continue
        if i in joint and all(isinstance(outcome, str) for outcome in scored[i]):
            scored[i] = [_cause(joint[i])] * len(scored[i])  # a function of groups may fail on any single sample
        elif doubt:
            advice = f"if it does, set {caller.binding.name.rpartition(':')[2]}.independent = True"
            failure = f"{_cause(joint.get(i))} ({_PARTIAL}, but {doubt}; {advice})"
            scored[i] = [outcome if isinstance(outcome, str) else failure for outcome in scored[i]]
    return [scored[i] for i in range(len(groups))]


def _cause(reply: Reply | None) -> str:
    return str(failure_of(reply)) if reply else "lost a sample of the group to a failed episode"


def _call[Key: (int, tuple[int, int])](
    caller: Caller, units: Iterable[tuple[Key, Group]], retry: bool
) -> dict[Key, Reply]:
    """Makes a call for each unit as it comes, and with `retry` another if that fails. Returns the replies by key."""
    asked: dict[Key, Group] = {}
    first_replies = caller.call_each(asked.setdefault(key, unit) for key, unit in units)
    replies = dict(zip(asked, first_replies, strict=True))
    failed = sorted(key for key, reply in replies.items() if retry and failure_of(reply))
    replies.update(zip(failed, caller.call_each(asked[key] for key in failed), strict=True))
    return {key: replies[key] for key in sorted(replies)}


def _call_whole(caller: Caller, arriving: ArrivingGroups) -> dict[int, Reply]:
    """Returns the replies for the groups that have all their members."""
    whole = ((i, group) for i, group in arriving if not any(episode.failure for episode in group))
    return _call(caller, whole, retry=True)


def _one_by_one(caller: Caller, arriving: ArrivingGroups) -> list[list[Outcome]]:
    singles = (((i, j), [episode]) for i, group in arriving for j, episode in enumerate(survivors(group)))
    replies = iter(_call(caller, singles, retry=True).values())
    return [[_first(next(replies)) for _ in survivors(group)] for group in arriving.in_order()]


def _whole_or_nothing(caller: Caller, arriving: ArrivingGroups) -> list[list[Outcome]]:
    replies = _call_whole(caller, arriving)
    scored: list[list[Outcome]] = []
    for i, group in enumerate(arriving.in_order()):
        reply = replies.get(i)
        if reply and isinstance(reply.result, list):
            scored.append(reply.result)
        else:
            scored.append([_cause(reply) for _ in survivors(group)])
    return scored


def _first(reply: Reply) -> Outcome:
    return reply.result[0] if isinstance(reply.result, list) else str(failure_of(reply))


def _score(outcome: Outcome) -> float | str | None:
    return "failed" if isinstance(outcome, str) else outcome.get("score")


def _same(one: Outcome, other: Outcome) -> bool:
    first = _score(one)
    second = _score(other)
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6)  # float32 arithmetic may depend on a batch's size
    return first == second


def _variants(episode: Episode) -> list[Episode]:
    """Returns made-up completions that break the ties of a group: longer, shorter, with other numbers, and right."""
    *earlier, last = episode.messages
    text = last["content"]
    ids = episode.completion.ids
    forms = [
        (text * 2, ids * 2),
        (text[: len(text) // 2], ids[: len(ids) // 2 + 1]),
        (text.translate(_NEXT_DIGIT), ids),
    ]
    if episode.prompt.answer is not None:
        forms.append((str(episode.prompt.answer), ids))
    return [
        replace(
            episode, messages=[*earlier, last | {"content": new}], completion=replace(episode.completion, ids=tokens)
        )
        for new, tokens in forms
        if new != text
    ]


class _Evidence:
    """Tests whether a function gives samples the same values together as alone."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._alone: dict[int, tuple[Episode, Reply]] = {}  # by identity, which the kept episode reserves

    def call_alone(self, episodes: Group) -> None:
        replies = self._caller.call_each([[episode] for episode in episodes])
        self._alone |= {id(episode): (episode, reply) for episode, reply in zip(episodes, replies, strict=True)}

    def alone(self, episode: Episode) -> Reply:
        return self._alone[id(episode)][1]

    def _scorable(self, episodes: Group) -> list[Episode]:
        return [episode for episode in episodes if not isinstance(_first(self.alone(episode)), str)]

    def doubt(self, broken: Sequence[Group], varied: Sequence[Group]) -> str | None:
        """Returns a reason to doubt that the function is independent, or None.

        `broken` are the groups in question, and `varied` whole ones that got unequal rewards.
        """
        if not (remains := list(filter(None, map(self._scorable, broken)))):
            return None
        if doubt := self._first_doubt([group for group in remains if len(group) > 1]):
            return doubt
        # Equal samples tie in a ranking and agree in a vote, and distinct ones are all diverse. A mixture has neither.
        others = _variants(remains[0][0])
        self.call_alone([*others, *(episode for group in varied for episode in group)])
        others = self._scorable(others)
        mixture = [*others, *others, *reversed(remains[0]), *[remains[0][0]] * 2]
        tests = [mixture, *filter(None, map(self._scorable, varied))]
        if not varied and len({episode.text for group in (mixture, *remains) for episode in group}) == 1:
            return "too few samples are left to tell"
        return self._first_doubt(tests)

    def _first_doubt(self, tests: Sequence[Group]) -> str | None:
        futures = [self._caller.submit(self._compare, episodes) for episodes in tests]
        return next(filter(None, (future.result() for future in futures)), None)

    def _compare(self, worker: Call, episodes: Group) -> str | None:
        # A group may be too slow just because its samples add up. These values are only compared, and never count.
        timeout = self._caller.timeout + 2 * sum(self.alone(episode).seconds for episode in episodes)
        joint = self._caller.ask(worker, episodes, timeout)
        if failure_of(joint):
            joint = self._caller.ask(worker, episodes, timeout)
        if not isinstance(joint.result, list):
            return f"for samples that it can score alone, it {failure_of(joint)}"
        for episode, outcome in zip(episodes, joint.result, strict=True):
            if _same(outcome, _first(self.alone(episode))):
                continue
            # The first single call may have run in another process, with another state.
            if not _same(outcome, again := _first(self._caller.ask(worker, [episode]))):
                return f"it gave one sample {_score(again)} alone and {_score(outcome)} among others"
        return None
