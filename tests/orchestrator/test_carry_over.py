"""Which groups a step takes with carry-over, on replicas that decode made-up completions of known lengths."""

import json
import random
from collections import Counter
from contextlib import closing
from functools import cache

import numpy as np
import pytest

from postrain.cluster.faults import ActorLost
from postrain.guard.symptoms import detect_symptoms
from postrain.orchestrator import collector as collector_module
from postrain.orchestrator.collector import Collector
from postrain.orchestrator.sample_records import sample_records
from postrain.samples import Completion, Sample
from postrain.tasks.task import Task
from tests.support.models import make_config

END = 256
LETTER = ord("x")
LIMIT = 40


class Replica:
    """Writes `lengths[row]` tokens for a row. A token's logprob is minus the version, and its route the version."""

    def __init__(self, lengths):
        self.lengths = lengths
        self.version = 0
        self.passes = 0
        self.seeds = []
        self._running = {}

    def clear(self, _check_stop):
        self._running = {}

    def generate(self, new, steps, _check_stop):
        self._running |= {number: (request, decoding, []) for number, (request, decoding) in new.items()}
        self.seeds += [request.seed for request, _ in new.values()]
        for _ in range(steps):
            if ended := self._step(pausing=False):
                return ended
        return {}

    def pause(self, _check_stop):
        return self._step(pausing=True)

    def _step(self, pausing):
        self.passes += 1
        ended = {}
        for number, (request, decoding, ids) in list(self._running.items()):
            row, written = self.place_of(tuple(request.prompt_ids))
            ids.append(END if written + len(ids) + 1 == self.lengths[row] else LETTER)
            if ids[-1] == END or len(ids) == decoding.max_tokens or pausing:
                routes = np.full(len(request.prompt_ids) + len(ids) - 1, self.version)
                reason = "stop" if ids[-1] == END else "length"
                ended[number] = Completion(ids, [-self.version] * len(ids), reason, self.version, routes)
                del self._running[number]
        return ended


@pytest.fixture
def start(models, tmp_path, monkeypatch):
    """Makes a collector for so many steps of two groups, on rows whose completions have the given lengths."""
    monkeypatch.setattr(collector_module, "StoredRoutes", lambda routes: routes)
    collectors = []

    def make(lengths, steps, replicas=1, **settings):
        data = tmp_path / "rows.jsonl"
        data.write_text("".join(json.dumps({"prompt": f"{row}=", "answer": 1}) + "\n" for row in range(len(lengths))))
        sizes = {"rollout__prompts_per_step": 2, "rollout__group_size": 2, "rollout__max_tokens": LIMIT}
        settings = {"rollout__carry_over": True, "reward__fn": "exact_match", "eval__size": 0} | sizes | settings
        config = make_config(data__train=str(data), run__steps=steps, **settings)
        task = Task(config, models("glm", "experts"))
        prompts = task.prompts.draw(0, len(lengths)).prompts
        order = [prompt.index for prompt in prompts]

        @cache
        def place_of(ids):
            place = next(place for place, prompt in enumerate(prompts) if [*ids[: len(prompt.ids)]] == prompt.ids)
            return place, len(ids) - len(prompts[place].ids)

        collectors.append(Collector(config, task, [Replica(lengths) for _ in range(replicas)]))
        for replica in collectors[-1].replicas:
            replica.place_of = place_of
        collectors[-1].places_in = lambda batch: [order.index(group[0].prompt.index) for group in batch.groups]
        return collectors[-1]

    yield make
    for each in collectors:
        with closing(each.task):
            each.drop_carried()


def batches_of(collector, steps, after=None, resample=0):
    position, carried = (after.position, after.carried) if after else (0, ())
    batches = []
    for step in steps:
        for replica in collector.replicas:
            replica.version = step - 1
        batches.append(collector.collect(step, position, resample, carried))
        position, carried = batches[-1].position, batches[-1].carried
    return batches


def test_a_step_takes_the_first_groups_to_end_and_waits_for_one_only_when_it_is_due(start):
    collector = start([30, 2, 3, 4, 2, 2, 2, 2, 2, 2], steps=5, rollout__carry_over_steps=2)
    batches = batches_of(collector, range(1, 6))
    assert list(map(collector.places_in, batches)) == [[1, 2], [3, 4], [0, 5], [6, 7], [8, 9]]
    assert [batch.metrics["staleness"] for batch in batches] == [0, 1, 2, 1, 0]
    assert [batch.metrics["staleness_min"] for batch in batches] == [0, 0, 0, 1, 0]
    assert batches[-1].carried == ()


def test_each_token_keeps_the_logprob_route_and_version_of_the_adapter_that_sampled_it(start):
    collector = start([30, 2, 3, 5, 2, 2], steps=3, rollout__carry_over_steps=2)
    *_, last = batches_of(collector, range(1, 4))
    episode = last.groups[0][0]
    versions = [0] * 4 + [1] * 3 + [2] * 23  # a pause adds one token
    assert episode.completion.ids == [LETTER] * 29 + [END]
    assert (episode.completion.finish_reason, episode.completion.mask) == ("stop", None)
    assert episode.completion.logprobs == [-version for version in versions]
    assert episode.completion.routes.tolist() == [0] * (len(episode.prompt.ids) - 1) + versions
    (record,) = sample_records([[episode]], [[Sample(episode.prompt.ids, episode.completion, 0.0)]])
    assert (record["policy_version"], record["policy_versions"]) == (0, versions)
    assert set(Counter(collector.replicas[0].seeds).values()) == {1}


def test_the_length_limit_covers_all_stretches_even_if_a_pause_falls_on_it(start):
    collector = start([LIMIT - 1, LIMIT - 1, 99, LIMIT, 99, 99, 5, 99], steps=4)
    batches = batches_of(collector, range(1, 5))
    found = {
        place: (len(group[0].completion.ids), group[0].completion.finish_reason)
        for batch in batches
        for place, group in zip(collector.places_in(batch), batch.groups, strict=True)
    }
    assert [found[place] for place in (2, 3, 4, 7)] == [(40, "length"), (40, "stop"), (40, "length"), (40, "length")]


@pytest.mark.parametrize(("seed", "replicas", "extra", "bound"), [(0, 1, None, 3), (1, 2, 1, 1), (2, 3, 2, 2)])
def test_every_group_is_trained_once_whole_and_within_the_bound(start, seed, replicas, extra, bound):
    generator = random.Random(seed)
    lengths = [min(LIMIT, int(generator.paretovariate(0.7))) for _ in range(60)]
    collector = start(lengths, 30, replicas, rollout__carry_over_groups=extra, rollout__carry_over_steps=bound)
    batches = batches_of(collector, range(1, 31))
    trained = [pair for batch in batches for pair in zip(collector.places_in(batch), batch.groups, strict=True)]
    assert sorted(place for place, _ in trained) == list(range(60))
    assert all([len(episode.completion.ids) for episode in group] == [lengths[place]] * 2 for place, group in trained)
    assert 0 < max(batch.metrics["staleness"] for batch in batches) <= bound
    rates = (batch.metrics["tokens_per_s/rollout"] * batch.metrics["time/rollout"] for batch in batches)
    assert sum(rates) == pytest.approx(2 * sum(lengths))


@pytest.mark.parametrize("settings", [{}, {"rollout__carry_over_groups": 1}, {"rollout__carry_over": False}], ids=str)
def test_a_resume_begins_the_carried_groups_again_also_with_other_settings(start, settings):
    lengths = [30, 2, 3, 20, 2, 2, 2, 2]
    first = start(lengths, steps=4)
    (before,) = batches_of(first, [1])
    assert (before.position, before.carried) == (4, (0, 3))
    resumed = start(lengths, steps=4, **settings)
    batches = batches_of(resumed, range(2, 5), after=before)
    assert sorted(place for batch in batches for place in resumed.places_in(batch)) == [0, 3, 4, 5, 6, 7]


def test_after_a_lost_replica_the_step_begins_its_groups_again(start):
    collector = start([30, 2, 3, 20, 2, 2], steps=3)
    (before,) = batches_of(collector, [1])

    def die(*_):
        del collector.replicas[0].generate
        raise ActorLost("rollout-0-0 died.", ["rollout-0-0"])

    collector.replicas[0].generate = die
    with pytest.raises(ActorLost):
        batches_of(collector, [2], after=before)
    assert list(map(collector.places_in, batches_of(collector, [2, 3], after=before))) == [[4, 5], [0, 3]]


def test_dynamic_sampling_takes_its_further_rounds_from_the_same_groups(start):
    collector = start([30, *[2] * 19], steps=3, rollout__carry_over_steps=1)
    batches = batches_of(collector, range(1, 4), resample=1)  # all rewards are 0, so each step has both rounds
    assert [batch.metrics["prompts/sampled"] for batch in batches] == [4, 4, 4]
    assert (batches[-1].position, batches[-1].carried) == (12, ())


def test_dynamic_sampling_leaves_out_its_surplus_from_all_rounds(start, tmp_path):
    (tmp_path / "reward.py").write_text("def score(completion_ids): return [0, len(completion_ids[0]) > 2]")
    collector = start([2, 3, 3, 3] * 30, steps=99, reward__fn=f"{tmp_path}/reward.py:score")
    batches = batches_of(collector, range(1, 21), resample=1)
    assert all(episode.reward for batch in batches for _, episode in batch.groups[:1])
    with_surplus = [collector.places_in(batch) for batch in batches if batch.metrics["prompts/sampled"] == 4]
    assert {first < second for first, second in with_surplus} == {False, True}


def test_with_a_limit_on_episodes_none_is_left_under_way_for_an_evaluation(start):
    settings = {"eval__size": 1, "eval__every": 2, "env__concurrency": 8}
    collector = start([30, *[2] * 9], steps=5, **settings)
    assert [len(batch.carried) for batch in batches_of(collector, range(1, 6))] == [2, 0, 2, 0, 0]


@pytest.mark.parametrize(("later", "alarms"), [([2, 30], []), ([30, 30], ["reward_collapse"])])
def test_the_guard_judges_by_cohorts_which_length_does_not_sort(start, tmp_path, later, alarms):
    """A short answer is right."""
    (tmp_path / "reward.py").write_text("def score(completion_ids): return [len(ids) < 9 for ids in completion_ids]")
    settings = {"reward__fn": f"{tmp_path}/reward.py:score", "rollout__prompts_per_step": 64}
    collector = start([2, 30] * 96 + later * 96, steps=6, rollout__carry_over_steps=1, **settings)
    history = [{"step": step} | each.metrics for step, each in enumerate(batches_of(collector, range(1, 7)), 1)]
    assert [line["reward/mean"] for line in history[:2]] == [1, 0]
    assert [line["cohort/step"] for line in history[1:]] == [1, 2, 3, 4, 5]
    assert [line["cohort/reward/mean"] for line in history[1:3]] == [0.5, 0.5]
    symptoms = [pair for step in range(1, 7) for pair in detect_symptoms(history[:step], window=1).items()]
    assert sorted({kind for kind, symptom in symptoms if symptom.severity >= 1}) == alarms
