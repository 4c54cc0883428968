"""The losses and gradients of SFT, of distillation and of a KL term toward an adapter, against transformers."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from postrain.adapter.peft import save_adapter
from postrain.adapter.spec import AdapterSpec
from postrain.config import LoraConfig
from postrain.store.frozen_adapters import REFERENCE, TEACHER, FrozenAdapter, stored_settings
from tests.support.models import ALL_TARGETS, make_config, random_adapter, random_samples, spec_for
from tests.support.ranks import on_trainers
from tests.support.reference import per_expert_names, reference_for

SAMPLES = random_samples()
PAIRS = [(sample.prompt_ids, sample.completion.ids) for sample in SAMPLES]
LAYOUTS = {"one worker": (1, 1, 1, 1), "EP 2": (2, 1, 2, 1), "TP 2 and PP 2": (4, 2, 1, 2)}


def demonstration(sample):
    """Every third token of the completion is context."""
    mask = [index % 3 != 1 for index in range(len(sample.completion.ids))]
    return replace(sample, advantage=0.0, completion=replace(sample.completion, logprobs=[], mask=mask))


@pytest.fixture(scope="module")
def model(models, tmp_path_factory):
    """The policy, and a frozen adapter that has another rank, scale, layout and targets."""
    folder = models("glm", "experts")
    spec = spec_for(folder, make_config())
    other = AdapterSpec(spec.architecture, LoraConfig(6, 3.0, ["o_proj", "experts"], "shared_outer"))
    values = random_adapter(other, seed=1)
    save_adapter(stored := tmp_path_factory.mktemp("frozen"), other, values, "base")
    reference = reference_for(folder)
    theirs = reference.logprobs(PAIRS, per_expert_names(other, values), other.scale, temperature=0.7)
    frozen = FrozenAdapter(stored, stored_settings(stored, spec.architecture))
    return SimpleNamespace(folder=folder, reference=reference, frozen=frozen, theirs=[each.detach() for each in theirs])


@pytest.fixture(scope="module", params=LAYOUTS)
def trained(request, model):
    keys = ("trainer__workers", "trainer__tp", "trainer__ep", "trainer__pp")
    layout = dict(zip(keys, LAYOUTS[request.param], strict=True))
    targets = ["attention"] if request.param == "TP 2 and PP 2" else ALL_TARGETS["glm"]  # once, less than the teacher's
    config = make_config(**layout, lora__targets=targets, algo__importance__mode="none")
    served = [replace(s, teacher_logprobs=each.tolist()) for s, each in zip(SAMPLES, model.theirs, strict=True)]
    cases = {
        "sft": ({"algo.loss": "sft", "rollout.top_p": 0.5}, {}, list(map(demonstration, SAMPLES))),
        "adapter": ({"teacher.adapter": "any", "teacher.coef": 0.5}, {TEACHER: model.frozen}, SAMPLES),
        "server": ({"teacher.url": "any", "teacher.coef": 0.5}, {}, served),
        "start": ({"algo.kl.coef": 0.3}, {REFERENCE: model.frozen}, SAMPLES),
    }
    spec = spec_for(model.folder, config)
    results = on_trainers("gradients_with_frozen", config, model.folder, random_adapter(spec), list(cases.values()))[0]
    return spec, dict(zip(cases, results, strict=True))


def require_gradients(loss, leaves, gradients):
    for (name, _), want in zip(leaves.items(), torch.autograd.grad(loss, list(leaves.values())), strict=True):
        assert (gradients[name] - want).norm() < 1e-4 * want.norm(), name


def leaves_of(spec):
    return {name: value.requires_grad_() for name, value in random_adapter(spec).items()}


def test_sft_has_the_loss_and_gradients_of_transformers_with_labels(model, trained):
    spec, results = trained
    leaves = leaves_of(spec)
    weights = model.reference.weights(per_expert_names(spec, leaves), spec.scale)
    samples = list(map(demonstration, SAMPLES))
    count = sum(sum(sample.completion.mask) for sample in samples)
    loss = 0
    for sample in samples:
        ids = torch.tensor([sample.prompt_ids + sample.completion.ids])
        labels = ids.masked_fill(~torch.tensor([False] * len(sample.prompt_ids) + sample.completion.mask), -100)
        arguments = {"labels": labels, "num_items_in_batch": count, "use_cache": False}
        loss += torch.func.functional_call(model.reference.model, weights, (ids,), arguments, tie_weights=False).loss
    gradients, metrics = results["sft"]
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-4)
    require_gradients(loss, leaves, gradients)


def policy_and_advantages(model, spec, leaves):
    logprobs = torch.cat(model.reference.logprobs(PAIRS, per_expert_names(spec, leaves), spec.scale, temperature=0.7))
    return logprobs, torch.tensor([sample.advantage for sample in SAMPLES for _ in sample.completion.ids])


@pytest.mark.parametrize("teacher", ["adapter", "server"])
def test_a_teacher_adds_its_log_ratio_to_each_tokens_advantage(model, trained, teacher):
    spec, results = trained
    logprobs, advantages = policy_and_advantages(model, spec, leaves := leaves_of(spec))
    gap = torch.cat(model.theirs) - logprobs.detach()
    gradients, metrics = results[teacher]
    assert metrics["teacher/kl"] == pytest.approx(-gap.mean().item(), abs=1e-4)
    require_gradients(-((advantages + 0.5 * gap) * logprobs).mean(), leaves, gradients)


def test_the_kl_term_pulls_toward_the_references_adapter(model, trained):
    spec, results = trained
    logprobs, advantages = policy_and_advantages(model, spec, leaves := leaves_of(spec))
    gap = torch.cat(model.theirs) - logprobs
    kl = (gap.exp() - gap - 1).mean()
    gradients, metrics = results["start"]
    assert metrics["kl"] == pytest.approx(kl.item(), rel=1e-4)
    require_gradients(0.3 * kl - (advantages * logprobs).mean(), leaves, gradients)
