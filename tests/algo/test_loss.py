"""Objectives and regularizers, against cases worked by hand and against TRL."""

import math
from collections import defaultdict
from unittest.mock import MagicMock

import pytest
import torch
from trl import GRPOTrainer

from postrain.algo.advantages import group_relative, kl_parts, overlong_share
from postrain.algo.loss import Tokens, sequence_weights, token_losses
from postrain.algo.recipe import Recipe, scheduled
from postrain.config import Config, ScheduleConfig, changed


def loss_of(tokens, **settings):
    config = changed(Config(), {f"algo.{key.replace('__', '.')}": value for key, value in settings.items()})
    recipe = Recipe.at(config, 1)
    weights = torch.tensor(sequence_weights(tokens.lengths, recipe.objective.normalize, max_tokens=8))
    return (
        sum(token_losses(tokens, recipe)[0].values()) * weights.repeat_interleave(torch.tensor(tokens.lengths))
    ).sum()


def by_hand(advantages=(1.0, 1, 1, -1), **settings):
    """Two completions with the ratios 1.25, 0.5, 1.6 and 6. The reference and the sampler give each token half."""
    logprobs = torch.tensor([1.25, 0.5, 1.6, 6]).log().requires_grad_()
    zero = torch.zeros(4)
    half = torch.full((4,), math.log(0.5))
    tokens = Tokens([3, 1], logprobs, zero, zero, half, torch.tensor(advantages), logprobs.detach() + half)
    loss = loss_of(tokens, **settings)
    return loss.item(), torch.autograd.grad(loss, logprobs)[0].tolist()


@pytest.mark.parametrize(
    ("name", "loss", "gradient"),
    [
        ("grpo", (-1.2 - 0.5 - 1.2 + 6) / 4, [0, -0.5 / 4, 0, 6 / 4]),
        ("dapo", (-1.25 - 0.5 - 1.28 + 6) / 4, [-1.25 / 4, -0.5 / 4, 0, 6 / 4]),
        ("dr_grpo", (-1.2 - 0.5 - 1.2 + 6) / 16, [0, -0.5 / 16, 0, 6 / 16]),
        ("gspo", (-1 + 6) / 2, [-1 / 6, -1 / 6, -1 / 6, 6 / 2]),  # 1.25 x 0.5 x 1.6 = 1
        ("cispo", -math.log(1.25**1.25 * 0.5**0.5 * 1.6**1.6 / 6**5) / 4, [-1.25 / 4, -0.5 / 4, -1.6 / 4, 5 / 4]),
    ],
)
def test_each_objective_by_hand(name, loss, gradient):
    assert by_hand(loss=name) == (pytest.approx(loss, rel=1e-5), pytest.approx(gradient, rel=1e-5))


@pytest.mark.parametrize(
    ("estimator", "loss", "gradient"),
    [
        ("k1", math.log(2) * 9.35 / 4, [math.log(2) * ratio / 4 for ratio in (1.25, 0.5, 1.6, 6)]),
        ("k2", math.log(2) ** 2 / 2, [math.log(2) / 4] * 4),
        ("k3", 0.5 + math.log(2) - 1, [0.5 / 4] * 4),
    ],
)
def test_each_kl_estimator_by_hand(estimator, loss, gradient):
    got = by_hand([0.0] * 4, kl__coef=1.0, kl__estimator=estimator)
    assert got == (pytest.approx(loss, rel=1e-5), pytest.approx(gradient, rel=1e-5))


@pytest.mark.parametrize(
    ("mode", "level", "first", "second"),
    [("truncate", "token", 2, 2), ("truncate", "sequence", 3, 2), ("mask", "token", 2, 2), ("mask", "sequence", 0, 2)],
)
def test_importance_weights_by_hand(mode, level, first, second):
    _, gradient = by_hand(importance__mode=mode, importance__level=level, importance__high=3.0)
    assert gradient == pytest.approx([0, -0.5 / 4 * first, 0, 6 / 4 * second], rel=1e-5)


TRL_DEFAULTS = {
    "loss_type": "dapo",
    "importance_sampling_level": "token",
    "epsilon_low": 0.2,
    "epsilon_high": 0.2,
    "beta": 0.0,
    "use_vllm": False,
    "vllm_importance_sampling_clip_min": 0.9,
    "vllm_importance_sampling_clip_max": 1.1,
    "_entropy_bonus_enabled": False,
    "use_adaptive_entropy": False,
    "aux_loss_enabled": False,
    "top_entropy_quantile": 1.0,
    "off_policy_mask_threshold": None,
    "max_completion_length": 8,
    "current_gradient_accumulation_steps": 1,
}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"loss": "grpo"}, {}),
        ({"loss": "grpo", "normalize": "sequences"}, {"loss_type": "grpo"}),
        ({"loss": "dapo"}, {"epsilon_high": 0.28}),
        ({"loss": "dr_grpo"}, {"loss_type": "dr_grpo"}),
        ({"loss": "cispo", "clip_high": 0.3}, {"loss_type": "cispo", "epsilon_high": 1.3}),
        (
            {"loss": "gspo"},
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon_low": 3e-4, "epsilon_high": 4e-4},
        ),
        ({"kl__coef": 0.3}, {"beta": 0.3}),
        ({"entropy__coef": 0.3}, {"_entropy_bonus_enabled": True, "entropy_coef": 0.3}),
        *(
            (
                {"importance__mode": mode, "importance__level": level, "importance__low": 0.9, "importance__high": 1.1},
                {"use_vllm": True, "vllm_importance_sampling_mode": f"{level}_{mode}"},
            )
            for mode in ("truncate", "mask")
            for level in ("token", "sequence")
        ),
    ],
)
def test_loss_and_gradients_equal_trls(ours, theirs):
    torch.manual_seed(0)
    lengths = [1, 8, 3, 5, 2, 7, 4, 6]
    mask = torch.arange(8) < torch.tensor(lengths)[:, None]
    advantages = torch.randn(8)
    old = -torch.rand(8, 8)
    logprobs, reference, sampled = (old + size * torch.randn(8, 8) for size in (0.4, 0.4, 0.1))
    leaves = logprobs.requires_grad_(), torch.rand(8, 8).requires_grad_()
    trainer = MagicMock(**TRL_DEFAULTS | theirs, _metrics=defaultdict(lambda: defaultdict(list)))
    trainer.args.configure_mock(delta=None, use_bias_correction_kl=False, steps_per_generation=1)
    trainer.accelerator.configure_mock(device="cpu", num_processes=1, gather=lambda x: x, reduce=lambda x, **_: x)
    trainer._get_per_token_logps_and_entropies.return_value = *leaves, None
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask.long())
    inputs |= {"advantages": advantages, "old_per_token_logps": old, "ref_per_token_logps": reference}
    inputs |= {"sampling_per_token_logps": sampled, "num_items_in_batch": mask.sum()}
    want = GRPOTrainer._compute_loss(trainer, None, inputs)
    columns = *leaves, old, sampled, advantages[:, None].expand(8, 8), reference
    got = loss_of(Tokens(lengths, *(column[mask] for column in columns)), **ours)
    torch.testing.assert_close(got, want)
    mine, trls = (torch.autograd.grad(loss, leaves, materialize_grads=True) for loss in (got, want))
    assert trls[0].any()
    torch.testing.assert_close(mine, trls)


def test_advantages_are_relative_to_the_group_and_zero_where_it_agrees():
    assert group_relative([0, 2, 4]) == pytest.approx([-1, 0, 1], rel=1e-3)
    assert group_relative([0, 2, 1], scale=False) == [-1, 1, 0]
    assert kl_parts([0, 2, 1], [0, 0, 3], scale=False) == [1, 1, -2]
    assert group_relative([0.1] * 3) == kl_parts([0.1] * 3, [0, 1, 2], scale=True) == [0] * 3


def test_the_overlong_penalty_rises_over_the_last_tokens():
    assert [overlong_share(length, 10, 4) for length in (1, 6, 7, 10)] == [0, 0, 0.25, 1]


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (ScheduleConfig(), [1] * 6),
        (ScheduleConfig(warmup=2, decay="linear"), [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (ScheduleConfig(decay="cosine", end=3, floor=0.2), [1, 0.8, 0.4, 0.2, 0.2, 0.2]),
    ],
)
def test_schedules(schedule, factors):
    assert [scheduled(schedule, step, 6) for step in range(1, 7)] == pytest.approx(factors)
