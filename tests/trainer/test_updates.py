"""Several updates per batch, routing replay and gradient shares, against transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.models import make_config, random_adapter, random_samples, spec_for
from tests.support.ranks import on_trainers
from tests.support.reference import Reference, per_expert_names, reference_for


def pairs(samples):
    return [(sample.prompt_ids, sample.completion.ids) for sample in samples]


def along_tokens(samples, value_of):
    return torch.tensor([value_of(sample) for sample in samples for _ in sample.completion.ids])


def test_minibatches_and_epochs_clip_against_the_policy_that_sampled(models):
    layout = {"trainer__workers": 2, "trainer__pp": 2, "rollout__group_size": 2, "algo__importance__mode": "none"}
    settings = {
        "optim__eps": 1e-3,
        "optim__max_grad_norm": 99,
        "optim__weight_decay": 0.5,
        "optim__schedule__warmup": 2,
    }
    config = make_config("granite", **layout, **settings, algo__minibatches=2, algo__epochs=2, optim__lr=0.2)
    folder = models("granite", "experts")
    samples = random_samples()
    spec = spec_for(folder, config)
    reference = reference_for(folder)
    leaves = {name: value.requires_grad_() for name, value in random_adapter(spec).items()}
    optimizer = torch.optim.AdamW(leaves.values(), lr=0.1, betas=(0.9, 0.98), eps=1e-3, weight_decay=0.5)

    def logprobs(part, weights=leaves):
        return reference.logprobs(pairs(part), per_expert_names(spec, weights), spec.scale, temperature=0.7)

    gaps = [base - own for own, base in zip(logprobs(samples), logprobs(samples, {}), strict=True)]
    parts = samples[0:2] + samples[4:6], samples[2:4] + samples[6:8]
    for part, old in [(part, torch.cat(logprobs(part)).detach()) for part in parts] * 2:
        ratio = (torch.cat(logprobs(part)) - old).exp()
        advantages = along_tokens(part, lambda s: s.advantage)
        optimizer.zero_grad()
        torch.max(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)).mean().backward()
        optimizer.step()
    got = on_trainers("train_once", config, folder, random_adapter(spec), samples)[0]
    assert got["metrics"]["updates"] == 4
    assert got["metrics"]["clip_share"] > 0.02
    torch.testing.assert_close(
        got["adapter"], {name: leaf.detach() for name, leaf in leaves.items()}, atol=2e-4, rtol=0
    )
    for divergence, gap in zip(got["kl"], gaps, strict=True):
        assert divergence.estimate == pytest.approx((gap.exp() - gap - 1).sum().item(), abs=1e-4)
        assert divergence.log_ratio == pytest.approx(-gap.sum().item(), abs=1e-4)


def test_the_entropy_under_top_p_counts_skipped_samples_as_it_does_the_others(models):
    config = make_config("granite", trainer__workers=4, trainer__pp=2, rollout__top_p=0.1)
    folder = models("granite", "experts")
    samples = [replace(sample, advantage=float(i > 0)) for i, sample in enumerate(random_samples())]
    spec = spec_for(folder, config)
    logits = reference_for(folder).logits(pairs(samples), per_expert_names(spec, random_adapter(spec)), spec.scale)
    want = torch.distributions.Categorical(logits=torch.cat(logits) / 0.7).entropy().mean().item()
    for metrics in on_trainers("metrics", config, folder, random_adapter(spec), samples):
        assert metrics["skipped_share"] > 0
        assert metrics["entropy"] == pytest.approx(want, abs=1e-4)


@pytest.mark.parametrize("layout", [(1, 1, 1, 1), (4, 2, 2, 2)])
def test_replayed_routes_hold_under_packing_recompute_and_parallelism(models, layout):
    sizes = dict(zip(("trainer__workers", "trainer__tp", "trainer__ep", "trainer__pp"), layout, strict=True))
    config = make_config("granite", **sizes, trainer__recompute=True, trainer__micro_batch_tokens=51)
    config.algo.routing_replay = True
    config.algo.importance.mode = "none"
    folder = models("granite", "experts")
    samples = []
    for sample in random_samples():  # routes that no router would choose, but that depend on the prefix alone
        sums = np.cumsum((sample.prompt_ids + sample.completion.ids)[:-1])[:, None, None]
        routes = (sums + np.arange(3)[:, None] + np.array([0, 3])) % 8
        samples.append(replace(sample, completion=replace(sample.completion, routes=routes.astype(np.uint8))))
    spec = spec_for(folder, config)
    reference = Reference(folder)
    logprobs = []
    leaves = {name: value.requires_grad_() for name, value in random_adapter(spec).items()}
    for sample in samples:
        with reference.routed(torch.from_numpy(sample.completion.routes).long()):
            logprobs += reference.logprobs(pairs([sample]), per_expert_names(spec, leaves), spec.scale, temperature=0.7)
    (-along_tokens(samples, lambda s: s.advantage) * torch.cat(logprobs)).mean().backward()
    ((gradients, metrics),) = on_trainers("gradients_under", config, folder, random_adapter(spec), samples, [{}])[0]
    for name, leaf in leaves.items():
        assert (gradients[name] - leaf.grad).norm() < 1e-4 * leaf.grad.norm(), name
    assert 0.9 < metrics["mismatch/routes"] <= 1
    assert 1 < metrics["experts/load"] < 1.6


def test_gradient_shares_equal_autograds_at_the_logits(models):
    config = make_config(algo__kl__coef=0.3, algo__entropy__coef=0.5, algo__importance__mode="none")
    folder = models("glm", "experts")
    samples = [replace(s, kl_advantage=0.1) for s in random_samples()]
    spec = spec_for(folder, config)
    reference = reference_for(folder)
    named = per_expert_names(spec, random_adapter(spec))
    logits = (torch.cat(reference.logits(pairs(samples), named, spec.scale)) / 0.7).detach().requires_grad_()
    policy = torch.distributions.Categorical(logits=logits)
    logprobs = policy.log_prob(torch.tensor([token for _, ids in pairs(samples) for token in ids]))
    gap = torch.cat(reference.logprobs(pairs(samples), temperature=0.7)).detach() - logprobs
    losses = {
        "reward": -along_tokens(samples, lambda s: s.advantage - 0.1) * logprobs,
        "kl": 0.3 * (gap.exp() - gap - 1) - 0.1 * logprobs,
        "entropy": -0.5 * policy.entropy(),
    }
    norms = {
        term: torch.autograd.grad(loss.sum(), logits, retain_graph=True)[0].norm() for term, loss in losses.items()
    }
    (metrics,) = on_trainers("metrics", config, folder, random_adapter(spec), samples)
    for term, norm in norms.items():
        assert metrics[f"grad_share/{term}"] == pytest.approx((norm / sum(norms.values())).item(), rel=1e-3)
