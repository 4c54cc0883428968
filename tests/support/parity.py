"""What transformers says that a trainer must compute, and that a sampler must report."""

import pytest
import torch

from tests.support.models import spec_for
from tests.support.reference import per_expert_names, reference_for


def expected(folder, config, adapter, samples):
    """Logits, logprobs and gradients of the loss, written out from its definition."""
    spec = spec_for(folder, config)
    reference = reference_for(folder)
    algo = config.algo
    leaves = {name: value.clone().requires_grad_() for name, value in adapter.items()}
    pairs = [(sample.prompt_ids, sample.completion.ids) for sample in samples]
    logits = reference.logits(pairs, per_expert_names(spec, leaves), spec.scale)
    labels = torch.tensor([token for _, ids in pairs for token in ids])
    policy = torch.distributions.Categorical(logits=torch.cat(logits) / config.rollout.temperature)
    logprobs = policy.log_prob(labels)
    ratio = (logprobs - torch.tensor([value for sample in samples for value in sample.completion.logprobs])).exp()
    advantages = torch.tensor([sample.advantage for sample in samples for _ in sample.completion.ids])
    loss = -advantages * ratio.detach().clamp(max=2) * (logprobs - logprobs.detach()).exp()
    gap = torch.cat(reference.logprobs(pairs, temperature=config.rollout.temperature)).detach() - logprobs
    loss = loss + algo.kl.coef * (gap.exp() - gap - 1) - algo.entropy.coef * policy.entropy()
    loss.mean().backward()
    return {
        "logits": torch.cat(logits).detach(),
        "logprobs": torch.cat(logits).detach().log_softmax(-1)[range(len(labels)), labels],
        "gradients": {name: leaf.grad for name, leaf in leaves.items()},
        "loss": loss.mean().item(),
        "entropy": policy.entropy().mean().item(),
    }


def assert_matches_in_float32(got, want):
    """Holds a result of `trainer_jobs.one_step` against one of `expected`."""
    torch.testing.assert_close(torch.cat(got["logits"]), want["logits"], atol=1e-4, rtol=0)
    logprobs = torch.tensor([value for sample in got["logprobs"] for value in sample])
    torch.testing.assert_close(logprobs, want["logprobs"], atol=1e-4, rtol=0)
    for name, gradient in want["gradients"].items():
        assert gradient.norm() > 0, name
        assert (got["gradients"][name] - gradient).norm() < 1e-4 * gradient.norm(), name
    norm = torch.stack([gradient.norm() for gradient in want["gradients"].values()]).norm().item()
    assert got["metrics"]["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert got["metrics"]["loss"] == pytest.approx(want["loss"], abs=1e-4)
    assert got["metrics"]["entropy"] == pytest.approx(want["entropy"], abs=1e-4)


def sampling_error(folder, spec, adapter, requests, completions, decoding):
    """How far each sampled token's logprob is from transformers'."""
    pairs = [(request.prompt_ids, completion.ids) for request, completion in zip(requests, completions, strict=True)]
    named = per_expert_names(spec, adapter)
    want = reference_for(folder).logprobs(pairs, named, spec.scale, decoding.temperature, decoding.top_p)
    return (torch.tensor([value for each in completions for value in each.logprobs]) - torch.cat(want)).abs()
