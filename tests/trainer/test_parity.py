"""The trainer against transformers, in float32 and with an adapter that is non-zero everywhere."""

from dataclasses import replace

import pytest
import torch

from tests.support.models import make_config, random_adapter, random_samples, rewrite, spec_for
from tests.support.parity import assert_matches_in_float32, expected
from tests.support.ranks import on_trainers
from tests.support.reference import per_expert_names, reference_for


def assert_matches_transformers(folder, config):
    adapter = random_adapter(spec_for(folder, config))
    samples = random_samples()
    got = on_trainers("one_step", config, folder, adapter, samples)[0]
    assert_matches_in_float32(got, expected(folder, config, adapter, samples))


@pytest.mark.parametrize(("form", "ep"), [("nvidia", 1), ("experts", 2)])
@pytest.mark.parametrize("family", ["glm", "qwen", "granite"])
def test_logits_and_gradients_match_transformers(models, family, form, ep):
    assert_matches_transformers(models(family, form), make_config(family, trainer__workers=ep, trainer__ep=ep))


@pytest.mark.parametrize(("family", "form"), [("qwen", "compressed"), ("glm", "bf16")])
def test_other_checkpoint_forms_match(models, family, form):
    assert_matches_transformers(models(family, form), make_config(family))


@pytest.mark.parametrize("family", ["glm", "granite"])
def test_recompute_and_regularizers_match(models, family):
    config = make_config(family, trainer__recompute=True, algo__kl__coef=0.3, algo__entropy__coef=0.2)
    assert_matches_transformers(models(family, "experts"), config)


@pytest.mark.parametrize("family", ["glm", "qwen", "granite"])
def test_tensor_expert_and_pipeline_parallelism_together_match(models, family):
    layout = {"trainer__workers": 4, "trainer__tp": 2, "trainer__ep": 2, "trainer__pp": 2}
    config = make_config(
        family, **layout, trainer__recompute=True, algo__kl__coef=0.3, lora__expert_layout="shared_outer"
    )
    assert_matches_transformers(models(family, "all"), config)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen", {"norm_topk_prob": False}), ("glm", {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 4})],
)
def test_other_routing_rules_match(models, tmp_path, family, settings):
    folder = rewrite(
        models(family, "experts"), tmp_path / "model", change_config=lambda config: config.update(settings)
    )
    assert_matches_transformers(folder, make_config(family))


@pytest.mark.parametrize("job", ["gradients_under", "gradients_by_segment"])
def test_a_shared_system_prompt_matches_and_an_environments_tokens_get_no_gradient(models, job):
    folder = models("granite", "experts")
    config = make_config("granite", algo__importance__mode="none")
    spec = spec_for(folder, config)
    samples = []
    for sample in random_samples(((30, 9), (None, 1), (None, 12), (25, 6), (40, 8), (None, 7)), opening=range(20)):
        mask = [not 2 <= i < 5 for i in range(len(sample.completion.ids))]
        samples.append(replace(sample, completion=replace(sample.completion, logprobs=[-6.0] * sum(mask), mask=mask)))
    leaves = {name: value.requires_grad_() for name, value in random_adapter(spec).items()}
    pairs = [(sample.prompt_ids, sample.completion.ids) for sample in samples]
    logprobs = reference_for(folder).logprobs(pairs, per_expert_names(spec, leaves), spec.scale, temperature=0.7)
    torch.cat(
        [-s.advantage * each[s.completion.mask] for s, each in zip(samples, logprobs, strict=True)]
    ).mean().backward()
    ((gradients, _),) = on_trainers(job, config, folder, random_adapter(spec), samples, [{}])[0]
    for name, leaf in leaves.items():
        assert (gradients[name] - leaf.grad).norm() < 1e-4 * leaf.grad.norm(), name
