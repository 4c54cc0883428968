"""The trainer on one GPU, with adapters that are non-zero everywhere.

This file needs Megatron-Core and transformers, and neither vLLM nor Ray. Its trainers live in pytest's own process.
"""

import gc

import pytest
import torch
import torch.distributed as dist

from postrain.errors import PostrainError
from postrain.memory.footprint import ModelFootprint
from postrain.models.weights import BaseWeights
from tests.support.models import make_config, random_adapter, random_samples, spec_for
from tests.support.parity import assert_matches_in_float32, expected
from tests.support.ranks import ENVIRONMENT
from tests.support.reference import reference_for, stored_tensors

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:GPTModel was called without")]
SAMPLES = random_samples(((30, 9), (None, 1), (None, 12), (5, 1), (1, 6)))
BFLOAT16 = {"model__dtype": "bfloat16"}


@pytest.fixture(scope="module")
def jobs():
    """Imported here, so that a run without these tests does not load Megatron-Core."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        from tests.support import trainer_jobs

        yield trainer_jobs
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def build(jobs, tmp_path_factory):
    rendezvous = f"file://{tmp_path_factory.mktemp('rendezvous')}/store"
    return lambda config, folder: jobs.build(config, folder, "cuda:0", 0, rendezvous)


@pytest.fixture
def decoding(monkeypatch):
    """Decodes the weights before it multiplies, as at a recipe's numbers of tokens."""
    monkeypatch.setattr("postrain.nvfp4.gpu.FUSED_MAX_ROWS", 0)


def joined(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def distance(got, want):
    return ((got - want).norm() / want.norm()).item()


def assert_matches_in_bfloat16(got, want, tolerance):
    assert distance(torch.cat(got["logits"]), want["logits"]) < tolerance, "the values differ from transformers'"
    for name, gradient in want["gradients"].items():
        assert distance(got["gradients"][name], gradient) < 3 * tolerance, name


def test_the_audit_finds_the_planned_bytes_and_then_a_second_copy(build, models):
    reference_for.cache_clear()  # it holds decoded copies
    base = BaseWeights(models("wide", "experts"))
    config = make_config("qwen", **BFLOAT16)
    state = ModelFootprint(config, base.architecture, base.weight_format, gpu=True).trainer_state(range(3))
    planned = state["packed base"] + state["unquantized base"]
    trainer = build(config, base.folder)
    audit = trainer.audit()
    assert audit.copies == []
    assert audit.base_bytes == pytest.approx(planned, rel=0.01)
    trainer.kept = [buffer.clone() for buffer in trainer.model.buffers()]
    with pytest.raises(PostrainError, match=r"held twice.\n  model.layers.* on cuda"):
        trainer.audit().require_within(planned, "trainer-0")


@pytest.mark.parametrize(
    ("family", "form", "settings"),
    [
        ("glm", "experts", {"trainer__recompute": True, "lora__expert_layout": "shared_outer"}),
        ("qwen", "all", {"algo__kl__coef": 0.3, "algo__entropy__coef": 0.2}),
        ("granite", "experts", {}),
    ],
    ids=["glm", "qwen", "granite"],
)
def test_float32_matches_transformers_and_adamw(jobs, build, models, decoding, family, form, settings):
    folder = models(family, form)
    config = make_config(family, optim__max_grad_norm=0.05, optim__eps=1e-5, **settings)
    adapter = random_adapter(spec_for(folder, config))
    got = jobs.one_step(build(config, folder), adapter, SAMPLES)
    want = expected(folder, config, adapter, SAMPLES)
    assert_matches_in_float32(got, want)
    parameters = {name: torch.nn.Parameter(value.clone()) for name, value in adapter.items()}
    for name, parameter in parameters.items():
        parameter.grad = want["gradients"][name]
    torch.nn.utils.clip_grad_norm_(parameters.values(), 0.05)
    torch.optim.AdamW(parameters.values(), lr=1e-2, betas=(0.9, 0.98), eps=1e-5, weight_decay=0).step()
    start = joined(adapter)
    assert distance(joined(got["adapter"]) - start, joined(parameters).detach() - start) < 1e-3


@pytest.mark.parametrize("share_prompts", [True, False], ids=["shared_prompts", "separate_prompts"])
def test_bfloat16_is_close_to_transformers(jobs, build, models, decoding, share_prompts):
    """With separate prompts, attention is Transformer Engine's where that is installed."""
    folder = models("unrouted", "experts")
    config = make_config("qwen", trainer__share_prompts=share_prompts, **BFLOAT16)
    adapter = random_adapter(spec_for(folder, config))
    got = jobs.one_step(build(config, folder), adapter, SAMPLES)
    assert_matches_in_bfloat16(got, expected(folder, config, adapter, SAMPLES), tolerance=0.03)


def test_the_sparse_attention_kernels_are_close_to_transformers(jobs, build, models, decoding):
    """Tokens have up to twice the keys that attention keeps. Rounding changes a few of the choices."""
    folder = models("unrouted_glm", "experts")
    config = make_config(rollout__max_prompt_tokens=120, trainer__micro_batch_tokens=256, **BFLOAT16)
    adapter = random_adapter(spec_for(folder, config))
    samples = random_samples(((116, 12), (70, 12)))
    got = jobs.one_step(build(config, folder), adapter, samples)
    assert_matches_in_bfloat16(got, expected(folder, config, adapter, samples), tolerance=0.1)


@pytest.mark.parametrize("offload", [False, True], ids=["in_place", "offloaded"])
def test_a_release_gives_memory_back_and_changes_no_result(jobs, build, models, decoding, offload):
    folder = models("granite", "experts")
    config = make_config("granite", cluster__offload=offload)
    adapter = random_adapter(spec_for(folder, config))
    trainer = build(config, folder)
    trainer.score(SAMPLES)
    gc.collect()
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")  # stays in PyTorch's cache, as a step's activations do
    allocated = torch.cuda.memory_allocated()
    reserved = torch.cuda.memory_reserved()
    trainer.release()
    assert reserved - torch.cuda.memory_reserved() >= 1 << 28
    freed = allocated - torch.cuda.memory_allocated()
    trainer.restore()
    returned = torch.cuda.memory_allocated() - (allocated - freed)
    assert freed > returned  # by the buffer that weights are decoded into
    stored = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    assert returned > 0.8 * stored if offload else returned == 0
    assert_matches_in_float32(jobs.one_step(trainer, adapter, SAMPLES), expected(folder, config, adapter, SAMPLES))


def test_a_resumed_trainer_starts_from_the_saved_bits_and_goes_on_alike(jobs, build, models, decoding, tmp_path):
    folder = models("granite", "experts")
    config = make_config("granite", optim__eps=1e-5)
    first = SAMPLES
    second = random_samples(((9, 5), (None, 7)), seed=1)
    options = {"adapter": random_adapter(spec_for(folder, config)), "save": tmp_path / "step", "save_after": 1}
    undisturbed = jobs.train(build(config, folder), [first, second], options)
    resumed = jobs.train(build(config, folder), [second], {"resume": tmp_path / "step"})
    saved = stored_tensors(tmp_path / "step")
    for kind, prefix in (("adapter", "adapter"), ("moment", "exp_avg_sq")):
        start = joined({name: saved[f"{prefix}/{name}"] for name in resumed[kind]})
        assert torch.equal(joined(resumed["start"][kind]), start)
        # Not bit for bit: a GPU sums with atomics.
        assert distance(joined(resumed[kind]) - start, joined(undisturbed[kind]) - start) < 1e-3
