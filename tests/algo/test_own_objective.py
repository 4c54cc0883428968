"""The user's `algo.advantage` and `algo.loss`, and a teacher, on a policy that is a table."""

import math
import pickle
from pathlib import Path

import pytest
import torch

from postrain.algo.loss import is_finite_update
from postrain.config import Config
from postrain.errors import PostrainError
from postrain.orchestrator.advantages import compute_advantages
from postrain.orchestrator.objective_parts import ObjectiveParts
from postrain.orchestrator.sample_records import sample_records
from postrain.samples import Completion
from postrain.tasks.data.rows import Prompt
from postrain.tasks.episode import Episode
from postrain.tasks.own_objective.advantage import OwnAdvantage
from postrain.tasks.own_objective.loss import OwnLoss
from postrain.tasks.sequences import TokenSequence
from tests.algo.table import Table, gradient, random_table, visits

PROMPT = Prompt("", [0], {}, "a row")
GROUPS = [[(0,), (1, 2)], [(2, 1), (2, 2)], [(1, 0), (0,)]]


@pytest.fixture
def own(tmp_path):
    def write(parameters, result):
        path = tmp_path / f"own{len(list(tmp_path.glob('*.py')))}.py"
        imports = "import statistics, torch\nfrom postrain.objectives import *"
        path.write_text(f"{imports}\ndef f({parameters}):\n    return {result}\n")
        return f"{path}:f"

    return write


def learn(**settings):
    return Table(random_table(0), random_table(1), **settings).learn(GROUPS, len, moved=random_table(0, 1.3))


def test_wrappers_of_the_built_ins_give_their_update_with_every_regularizer(own):
    shared = {"algo__kl__coef": 0.1, "algo__entropy__coef": 0.2, "algo__normalize": "sequences"}
    want, metrics = learn(**shared, algo__clip_high=0.05, algo__scale_advantages=False)
    loss = own("**tokens", "policy_loss(**tokens, clip_high=0.05)")
    got, own_metrics = learn(
        **shared, algo__loss=loss, algo__advantage=own("rewards", "group_relative(rewards, False)")
    )
    assert torch.equal(got, want)
    assert own_metrics == metrics
    assert metrics["clip_share"] > 0


def test_a_loss_of_both_logprobs_and_entropy_gives_the_update_of_the_built_in_bonus(own):
    update, _ = learn(algo__loss=own("**tokens", "policy_loss(**tokens)[0] - 0.2 * tokens['entropy']"))
    torch.testing.assert_close(update, learn(algo__entropy__coef=0.2)[0])
    assert not torch.allclose(update, learn()[0])


def test_samples_without_advantage_are_skipped_only_if_the_loss_is_zero_there(own):
    assert learn(algo__loss=own("logprobs, advantages", "-logprobs * advantages"))[1]["skipped_share"] == 0.4
    update, metrics = learn(algo__loss=own("entropy", "-entropy, {'sure': entropy < 9}"))
    assert (metrics["skipped_share"], metrics["objective/sure"], metrics["grad_share/reward"]) == (0, 1, 1)
    torch.testing.assert_close(update, learn(algo__entropy__coef=1.0, algo__advantage=own("rewards", "[0, 0]"))[0])


@pytest.mark.parametrize(
    ("parameters", "result", "message"),
    [
        ("logprobs", "logprobs.mean()", r"for each token, .* not the shape \[\]"),
        ("logprobs", "logprobs[:, None]", "not the shape"),
        ("logprobs", "None", "not a NoneType"),
        ("logprobs", "logprobs, {'mean': 1.0}", "the metric mean for each token"),
        ("logprobs", "logprobs.log()", "loss that is NaN"),
        ("logprobs, advantages", "logprobs * advantages / advantages.std()", "NaN .* where all advantages are 0"),
        ("logprobs, old_logprobs", "(logprobs - old_logprobs).square().sqrt()", "gradient that is NaN"),
        ("logprobs", "logprobs.detach()", "has no gradient"),
        ("old_logprobs, advantages", "old_logprobs * advantages", "has no gradient"),
        ("logprobs", "logprobs.exp().mul_(2)", "cannot be differentiated"),
        ("log_probs", "log_probs", "asks for log_probs. The keywords are lengths, logprobs"),
        ("logprobs", "1 / 0", r"raised ZeroDivisionError.*line 4"),
    ],
)
def test_a_faulty_loss_is_reported_by_its_trial(own, parameters, result, message):
    with pytest.raises(PostrainError, match=f"algo.loss=.*{message}"):
        OwnLoss(own(parameters, result)).check(longest=16)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("1.0", "must return a list"),
        ("rewards[1:]", "must return a list"),
        ("[[r] * 3 for r in rewards]", "returned 3 advantages for a sample with 1 completion_ids"),
        ("(r := torch.tensor(rewards)) / r.std()", r"nan, .* for the rewards \[0.0, 0.0"),
        ("[r / statistics.stdev(rewards) for r in rewards]", "raised ZeroDivisionError"),
        ("list(map(str, rewards))", "not a finite number"),
    ],
)
def test_a_faulty_advantage_is_reported_by_its_trial(own, result, message):
    with pytest.raises(PostrainError, match=f"algo.advantage=.*{message}"):
        OwnAdvantage(own("rewards", result)).check(4, [], PROMPT)


def test_a_ratio_of_whole_sequences_passes_the_trial_at_any_length(own):
    ratios = "torch.cat([part.sum().exp().expand(len(part)) for part in (logprobs - old_logprobs).split(lengths)])"
    loss = OwnLoss(own("logprobs, old_logprobs, advantages, lengths", f"-advantages * {ratios}"))
    loss.check(longest=65536)
    assert loss.needs_advantages


def test_a_metric_that_is_nan_does_not_hold_up_the_update(own):
    _, metrics = learn(algo__loss=own("logprobs, advantages", "-logprobs * advantages, {'log': advantages.log()}"))
    assert math.isnan(metrics["objective/log"])
    assert is_finite_update(metrics)
    assert not is_finite_update(metrics | {"loss": math.nan})


def test_a_trainer_gets_the_loss_as_it_was_when_the_run_began(own):
    name = own("logprobs", "2 * logprobs")
    sent = pickle.dumps(OwnLoss(name))
    Path(name.removesuffix(":f")).write_text("broken(")
    assert pickle.loads(sent)(logprobs=torch.ones(2))[0].tolist() == [2, 2]


def test_advantages_for_each_token_reach_only_the_sampled_ones_in_every_sequence(own):
    first = Completion([5, 6, 7], [-0.5, -0.25], "stop", 0, mask=[True, False, True])
    second = TokenSequence([0], Completion([8], [-0.125], "stop", 0))
    group = [Episode(PROMPT, first, [], 10.0, more_sequences=(second,)), Episode(PROMPT, second.completion, [], 20.0)]
    result = "[torch.tensor(i) + r + torch.tensor(p) for r, i, p in zip(rewards, completion_ids, rollout_logprobs)]"
    parts = ObjectiveParts(OwnAdvantage(own("rewards, completion_ids, rollout_logprobs", result)))
    samples, _ = compute_advantages([group], 1, Config(), None, parts)
    assert [sample.advantage for sample in samples[0]] == [[14.5, 16.75], [17.875], [27.875]]
    record, _ = sample_records([group], samples)
    assert (record["advantage"], record["token_advantages"]) == (16.375, [14.5, 16.75, 17.875])


def test_a_teacher_alone_lowers_the_kl_to_it_at_every_sampled_position():
    logits = random_table(0)
    teacher = random_table(2)
    settings = {"teacher__adapter": "any", "teacher__reward_coef": 0.0, "algo__normalize": "constant"}
    update = Table(logits, teacher=teacher, **settings).expected_update(reward=len)

    def divergence(leaf):
        own = leaf.log_softmax(-1)
        return (visits(own.detach()) * (own.exp() * (own - teacher.log_softmax(-1))).sum(-1)).sum()

    torch.testing.assert_close(update, -gradient(divergence, logits) / 2, atol=1e-6, rtol=0)


def test_a_teacher_and_a_reward_add_up():
    def update(**settings):
        return Table(random_table(0), teacher=random_table(2), **settings).learn(GROUPS, len)[0]

    alone = update(teacher__adapter="any", teacher__reward_coef=0.0)
    mixed = update(teacher__adapter="any", teacher__coef=0.5, teacher__reward_coef=3.0)
    torch.testing.assert_close(mixed, 0.5 * alone + 3 * update(), atol=1e-6, rtol=0)
