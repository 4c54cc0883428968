"""The newer families, from tiny checkpoints in their published names and formats, against transformers in float32."""

import json
import re
from dataclasses import replace
from functools import cache

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from postrain.adapter.peft import AdapterFile
from postrain.export.command import export
from postrain.models.expected_formats import expected_formats
from postrain.models.quantize import quantize_model
from postrain.models.weights import BaseWeights
from postrain.samples import Decoding, Request
from postrain.store.run_folder import RunFolder
from tests.export.test_export import SAMPLES, in_transformers, in_vllm
from tests.sampler import test_sampler
from tests.support.models import make_config, random_adapter, random_samples, rewrite, spec_for
from tests.support.parity import assert_matches_in_float32, expected, sampling_error
from tests.support.ranks import on_samplers, on_trainers
from tests.support.reference import per_expert_names, reference_for, stored_tensors
from tests.trainer import test_parity

FAMILIES = ["glm-5.3", "qwen3.6", "kimi-k2.6", "minimax-m2.5", "deepseek-v3.2"]
WRAPPED = {"qwen3.6", "kimi-k2.6"}
CASES = [(family, ranks) for family in FAMILIES for ranks in (1, 2)] + [("qwen-compressed", 2), ("glm-compressed", 2)]
CASES += [("minimax-compressed", 1)]


def config_for(family, ranks, **overrides):
    """With two ranks, both engines have TP 2 and EP 2."""
    layout = dict.fromkeys(("trainer__workers", "trainer__tp", "trainer__ep", "rollout__tp"), ranks)
    layout |= dict.fromkeys(("trainer__recompute", "rollout__expert_parallel"), ranks > 1)
    return make_config(family, **layout, **overrides)


@pytest.mark.parametrize(("family", "ranks"), CASES)
def test_logprobs_and_gradients_match_transformers_in_both_engines(models, family, ranks):
    folder = models(family, "published")
    config = config_for(family, ranks, lora__expert_layout="shared_outer" if ranks > 1 else "per_expert")
    test_parity.assert_matches_transformers(folder, config)
    test_sampler.assert_matches_transformers(folder, config, tolerance=1e-4)


def test_the_siblings_scales_differ_in_fp8_and_in_nvfp4(models):
    tensors = stored_tensors(models("glm-5.3", "published"))
    for name in ("0.mlp.{}_proj.weight_scale", "1.mlp.experts.0.{}_proj.weight_scale_2"):
        gate, up = (tensors["model.layers." + name.format(side)] for side in ("gate", "up"))
        assert abs(gate / up - 1) > 0.01


def test_deltanet_gives_the_same_packed_and_alone_over_several_chunks(models):
    folder = models("qwen3.6", "published")
    samples = random_samples(((70, 80), (2, 1), (1, 2), (60, 6), (None, 9)))
    adapter = random_adapter(spec_for(folder, make_config("qwen3.6")))
    configs = [make_config("qwen3.6", trainer__micro_batch_tokens=tokens) for tokens in (512, 1)]
    packed, alone = (on_trainers("one_step", config, folder, adapter, samples)[0] for config in configs)
    torch.testing.assert_close(torch.cat(packed["logits"]), torch.cat(alone["logits"]), atol=2e-5, rtol=0)
    for name, gradient in alone["gradients"].items():
        assert (packed["gradients"][name] - gradient).norm() < 2e-5 * gradient.norm(), name
    assert_matches_in_float32(packed, expected(folder, configs[0], adapter, samples))


def test_deltanets_state_survives_chunked_prefill_and_the_prefix_cache(models):
    folder = models("qwen3.6", "published")
    settings = {"rollout__batch_tokens": 48, "rollout__max_sequences": 3, "rollout__max_prompt_tokens": 200}
    config = make_config("qwen3.6", **settings, algo__routing_replay=True)
    spec = spec_for(folder, config)
    adapter = random_adapter(spec)
    prompts = [
        sample.prompt_ids for sample in random_samples(((190, 1), (1, 1), (None, 1), (150, 1)), opening=range(99))
    ]
    requests = [Request(prompt, seed) for seed, prompt in enumerate(prompts * 2)]
    decoding = Decoding(0.7, 1.0, 12, ())
    ((completions,),) = on_samplers("sample", config, folder, [(adapter, requests, decoding)])
    assert sampling_error(folder, spec, adapter, requests, completions, decoding).max() < 1e-4
    samples = [
        replace(SAMPLES[0], prompt_ids=r.prompt_ids, completion=c) for r, c in zip(requests, completions, strict=True)
    ]
    assert on_trainers("metrics", config, folder, adapter, samples)[0]["mismatch/routes"] == 0


@pytest.fixture(scope="module")
def saved(models, tmp_path_factory):
    """A run folder with a checkpoint from TP 2 and EP 2, its adapter, and transformers' logprobs under that."""

    @cache
    def save(family):
        run = RunFolder(tmp_path_factory.mktemp("run"))
        base = models(family, "published")
        settings = {"model__path": str(base), "run__dir": str(run.path), "data__train": "none"}
        config = config_for(family, 2, **settings, lora__expert_layout="shared_outer")
        spec = spec_for(base, config)
        adapter = random_adapter(spec)
        run.begin(config, 0)
        on_trainers(
            "save_and_score", config, base, adapter, run.checkpoint(1), BaseWeights(base).fingerprint(), SAMPLES
        )
        pairs = [(sample.prompt_ids, sample.completion.ids) for sample in SAMPLES]
        logprobs = reference_for(base).logprobs(pairs, per_expert_names(spec, adapter), spec.scale)
        return run, spec, adapter, torch.cat(logprobs).detach()

    return save


def assert_starts_a_run(folder, spec, adapter):
    """An adapter for PEFT has twice the rank in gate and up, and so starts a run of that rank."""
    stored = AdapterFile(folder, spec)
    experts = range(spec.architecture.experts.count)
    for name in [name for name in adapter if name.endswith("lora_A")]:
        other = name.replace("lora_A", "lora_B")
        a, b = (stored.read(spec.factors[each], experts) for each in (name, other))
        torch.testing.assert_close(b @ a, adapter[other] @ adapter[name])


@pytest.mark.parametrize("family", FAMILIES)
def test_one_worker_resumes_the_checkpoint_of_two(models, saved, family):
    run, _, adapter, _ = saved(family)
    config = make_config(family, lora__expert_layout="shared_outer")
    (state,) = on_trainers("train", config, models(family, "published"), [], {"resume": run.checkpoint(1)})
    torch.testing.assert_close(state["adapter"], adapter, atol=0, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_vllm_serves_the_export(saved, tmp_path, family):
    run, spec, adapter, want = saved(family)
    notes = export(run.path, tmp_path / "adapter", "vllm")
    assert "different global scales" in notes[0]
    assert any("FP8" in note for note in notes) == (family in ("glm-5.3", "qwen3.6"))
    assert_starts_a_run(tmp_path / "adapter", spec, adapter)
    options = {"language_model_only": True} if family in WRAPPED else {}
    if family == "kimi-k2.6":
        assert "takes no adapters" in notes[1]
        assert ".py files" in export(run.path, tmp_path / "merged", "bf16", measure=False)[-1]
        assert "--trust-remote-code" in (tmp_path / "merged/README.md").read_text()
        assert (in_vllm(tmp_path / "merged", **options) - want).abs().median() < 0.02
        return
    export(run.path, out := tmp_path / "out", "vllm", with_base=True)
    options |= {
        flag.replace("-", "_"): True for flag in re.findall(r"--(enable-m\S+)", (out / "README.md").read_text())
    }
    errors = (in_vllm(out / "base", out, max_lora_rank=8, **options) - want).abs()
    # In the others, the export rounds FP8 weights or dense siblings to bfloat16.
    assert errors.max() < 1e-4 if family == "minimax-m2.5" else errors.median() < 0.01


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_loads_the_adapter_onto_the_published_class(models, saved, tmp_path, family):
    run, _, adapter, want = saved(family)
    export(run.path, out := tmp_path / "out", "peft", with_base=True)
    auto_class = AutoModelForImageTextToText if family in WRAPPED else AutoModelForCausalLM
    assert auto_class.__name__ in (out / "README.md").read_text()
    settings = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = auto_class.from_pretrained(out / "base", **settings)
    assert not any(report.values()), report
    model = PeftModel.from_pretrained(model, out)
    assert len(load_file(out / "adapter_model.safetensors")) == sum("lora_" in name for name in model.state_dict())
    assert (in_transformers(model) - want).abs().median() < 0.02  # the base is rounded to bfloat16
    doubled = make_config(family, lora__rank=8, lora__alpha=12.0)
    assert_starts_a_run(out, spec_for(models(family, "published"), doubled), adapter)


def test_quantizing_a_multimodal_model_keeps_its_names_and_its_vision_tower(models, tmp_path):
    source = models("qwen3.6", "unquantized")
    quantize_model(source, tmp_path / "out")
    before = stored_tensors(source)
    after = stored_tensors(tmp_path / "out")
    assert any(".visual." in name for name in before)
    assert all(torch.equal(after[name], value) for name, value in before.items() if ".experts." not in name)
    assert after["model.language_model.layers.3.mlp.experts.7.up_proj.weight"].dtype == torch.uint8
    assert (
        "model.visual.merger.linear_fc1"
        in json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["ignore"]
    )


def test_kimi_k2_5s_names_and_a_stored_rotary_table_give_the_same_base(models, tmp_path):
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("language_model.model.layers", "language_model.layers")] = tensors.pop(name)
        tensors["language_model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)

    def declare(config):
        ignored = [f"language_model.layers.{name}*" for name in ("0.", "*.self_attn", "*.shared_experts")]
        config["quantization_config"] = {"quant_algo": "NVFP4", "ignore": ignored}

    source = models("kimi-k2.6", "published")
    base = BaseWeights(rewrite(source, tmp_path / "model", rename, declare))
    assert base.fingerprint() == BaseWeights(source).fingerprint()
    planned = expected_formats(base.folder, base.architecture, None, quantize=False)
    assert {name: planned(name) for name in base.matrix_formats()} == base.matrix_formats()


def test_qwens_text_model_loads_as_transformers_saves_it_alone(models, tmp_path):
    source = models("qwen3.6", "unquantized")
    AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).save_pretrained(tmp_path)
    base = BaseWeights(tmp_path)
    assert base.architecture.naming.wrapper is None
    assert base.fingerprint() == BaseWeights(source).fingerprint()
