"""The recipes of the newer checkpoints at their real sizes, from the configs alone."""

import copy
import math
import re

import pytest
import torch
import transformers

from postrain.errors import PostrainError
from postrain.hydra_config import load_config
from postrain.memory.hardware import described
from postrain.memory.search import fastest_layout
from postrain.memory.summary import Summary
from postrain.orchestrator.model_info import ModelInfo
from tests.support import glm_5_2
from tests.support.full_size import GLM_5_3, RECIPES, write_config

# For each recipe: its GPUs, and which of transformers' parameters are published as NVFP4 and as FP8.
PUBLISHED = {
    "glm_5_3_nvfp4": (8, r"\.experts\.", r"mlp\.\w+_proj"),
    "qwen3_6_35b_nvfp4": (1, r"\.experts\.|shared_expert\.|lm_head", r"self_attn\.\w_proj|in_proj_(qkv|z)|out_proj"),
    "kimi_k2_6_nvfp4": (6, r"\.experts\.", "^$"),
}


def footprint(folder, recipe, *overrides, config=None):
    folder = write_config(folder, config or RECIPES[recipe])
    settings = load_config([f"+experiment={recipe}", f"model.path={folder}", *overrides])
    info = ModelInfo(settings)
    return info, info.footprint(hardware := described(settings)), hardware


def bytes_by_transformers(folder, nvfp4, fp8):
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    sizes = {name: value.numel() for name, value in model.state_dict().items()}
    widths = {name: 9 / 16 if re.search(nvfp4, name) else 1 if re.search(fp8, name) else 2 for name in sizes}
    return sum(sizes.values()), sum(sizes[name] * widths[name] for name in sizes)


@pytest.mark.parametrize("recipe", PUBLISHED)
def test_it_fits_and_the_planned_tensors_are_transformers(tmp_path, recipe):
    gpus, nvfp4, fp8 = PUBLISHED[recipe]
    info, model, hardware = footprint(tmp_path, recipe)
    plan, verdict = info.plan(hardware)
    assert (plan.devices, list(plan.faults())) == (gpus, []), verdict
    shapes = info.architecture.tensors()
    values, size = bytes_by_transformers(tmp_path, nvfp4, fp8)
    assert sum(map(math.prod, shapes.values())) == values
    planned = sum(model.formats(name).nbytes(shape[0], math.prod(shape[1:]), 2) for name, shape in shapes.items())
    assert planned == pytest.approx(size, rel=2e-4)  # FP8 has a scale for each row


def test_kimi_fits_on_no_fewer_b200s_than_its_recipe_takes(tmp_path):
    _, model, hardware = footprint(tmp_path, "kimi_k2_6_nvfp4")
    assert fastest_layout(model, hardware, 6).plan.devices == 6
    assert fastest_layout(model, hardware, 5) is None


@pytest.mark.parametrize(
    ("module", "scheme", "cause"),
    [
        ("model.layers.1.mlp.down_proj", "FP8_PB_WO", r"layers\.1\.mlp\.down_proj quantized as FP8_PB_WO"),
        ("model.layers.5.mlp.experts", "FP8", r"the experts of model\.layers\.5\.mlp are FP8"),
        ("model.layers.1.mlp.up_proj", "NVFP4", r"gate_proj\.weight and .* are partly NVFP4 and partly FP8"),
        ("model.embed_tokens", "FP8", r"embed_tokens\.weight must not be quantized"),
    ],
)
def test_a_mix_that_cannot_run_is_refused_by_name_from_the_config(tmp_path, module, scheme, cause):
    config = copy.deepcopy(GLM_5_3)
    config["quantization_config"]["quantized_layers"][module] = {"quant_algo": scheme}
    with pytest.raises(PostrainError, match=cause):
        footprint(tmp_path, "glm_5_3_nvfp4", config=config)


def test_a_scheme_that_is_declared_in_the_text_models_config_is_refused_too(tmp_path):
    config = copy.deepcopy(RECIPES["kimi_k2_6_nvfp4"])
    del config["quantization_config"]
    config["text_config"]["quantization_config"] = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    with pytest.raises(PostrainError, match="quantized as pack-quantized"):
        footprint(tmp_path, "kimi_k2_6_nvfp4", config=config)


def test_sft_of_glm_5_2_is_planned_without_a_sampler_and_a_teacher_adds_only_its_adapter(tmp_path):
    def planned(*overrides):
        info, model, hardware = footprint(tmp_path, "glm_nvfp4", *overrides, config=glm_5_2.CONFIG)
        plan, verdict = info.plan(hardware)
        assert (plan.devices, plan.faults()) == (8, []), verdict
        return plan, Summary(model, plan, verdict).as_json()["estimates"]

    rl, rl_time = planned()
    sft, sft_time = planned("algo.loss=sft")
    assert sft.device("train") == sft.trainer["train"].total()
    assert sft.trainer["load"]["packed base"] == rl.shared_bytes[0] + rl.trainer["load"]["packed base"]
    assert sft_time["sampling_s"] == 0
    assert sft_time["update_s"] == pytest.approx(rl_time["update_s"] / 8, rel=0.1)
    taught, taught_time = planned("teacher.adapter=later", "algo.kl.coef=0.01", "algo.kl.reference=start")
    assert taught.trainer["train"] - rl.trainer["train"] == {"frozen adapters": 2 * rl.trainer["train"]["adapter"]}
    assert taught_time["update_s"] > rl_time["update_s"]
