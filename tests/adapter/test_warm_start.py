"""Adapters that PEFT itself writes either give PEFT's logits, or are refused by the name of the option."""

import copy
import json
import re
from dataclasses import fields
from functools import cache

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import config as variants
from safetensors.torch import load_file, save_file

from postrain.adapter.peft import AdapterFile, save_adapter
from postrain.errors import PostrainError
from postrain.export.adapters import write_for_peft
from postrain.hydra_config import parse_overrides
from postrain.orchestrator.warm_start import find_warm_start
from postrain.store.stored_adapter import StoredAdapter
from tests.support.models import make_config, random_adapter, spec_for
from tests.support.reference import per_expert_names, reference_for
from tests.support.stored import STORED_RUN

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
SEVEN = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
FUSED = ["experts.gate_up_proj", "experts.down_proj"]
IDS = list(range(20))


def base_model(folder):
    model = copy.deepcopy(reference_for(folder).model)
    model.load_state_dict(reference_for(folder).weights({}, 1))
    return model


def wrapped(folder, **options):
    torch.manual_seed(0)
    return get_peft_model(
        base_model(folder), LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ATTENTION} | options)
    )


@torch.no_grad()
def trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor([IDS])).logits[0, :-1]


def edit(folder, **options):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


def start(base, folder, **overrides):
    settings = {"model__path": str(base), "lora__init_from": str(folder), "lora__targets": ["attention", "experts"]}
    config = make_config(**settings | overrides)
    find_warm_start(config, spec_for(base, config))
    return config


def start_as_advised(base, folder):
    """The settings of at most one message must be enough."""
    try:
        return start(base, folder), ""
    except PostrainError as error:
        advice = re.search(r"Set (lora\..*)\.$", str(error))
        assert advice, error
        values = {each.key_or_group.replace(".", "__"): each.value() for each in parse_overrides(advice[1].split())}
        return start(base, folder, **values), advice[1]


def read_whole(base, folder, config):
    spec = spec_for(base, config)
    file = AdapterFile(folder, spec)
    return spec, {name: file.read(factor, range(8)) for name, factor in spec.factors.items()}


def assert_gives(want, base, folder, config):
    spec, adapter = read_whole(base, folder, config)
    pairs = [(IDS[:1], IDS[1:])]
    (got,) = reference_for(base).logits(pairs, per_expert_names(spec, adapter), spec.scale)
    torch.testing.assert_close(got, want, atol=2e-4, rtol=0)
    assert (want - reference_for(base).logits(pairs)[0]).abs().mean() > 0.01
    assert all(value.norm(dim=2).all() for name, value in adapter.items() if name.endswith("A")), "a rank cannot learn"


@pytest.fixture(scope="module")
def qwen(models):
    return models("qwen", "bf16")


@pytest.fixture(scope="module")
def plain(qwen, tmp_path_factory):
    """Makes a new folder with PEFT's files of an adapter on attention."""
    model = cache(lambda: trained(wrapped(qwen)))

    def make(**options):
        model().save_pretrained(folder := tmp_path_factory.mktemp("plain"))
        edit(folder, **options)
        return folder

    return make


@pytest.mark.parametrize("family", ["qwen", "glm4", "glm"])
def test_pefts_usual_seven_targets_load_at_the_rank_that_the_message_names(models, tmp_path, family):
    base = models(family, "bf16")
    model = trained(wrapped(base, target_modules=SEVEN))
    model.save_pretrained(tmp_path)
    config, advice = start_as_advised(base, tmp_path)
    assert advice.startswith("lora.rank=8 lora.alpha=12 lora.targets=[")
    assert_gives(logits_of(model), base, tmp_path, config)


HONOURED = [
    {"use_rslora": True, "r": 3},
    {"use_rslora": True, "target_modules": SEVEN},
    {"rank_pattern": {"q_proj": 2, r"layers\.1\..*o_proj": 7}},
    {"alpha_pattern": {r"0\.self_attn\.v_proj": 1, "v_proj": 20}},
    {"target_parameters": FUSED, "alpha_pattern": {"experts.down_proj": 2}, "rank_pattern": {"gate_up_proj": 3}},
    {"target_modules": r".*\.[qv]_proj"},
    {"exclude_modules": ["k_proj"]},
    {"layers_to_transform": [0, 1, 2], "layers_pattern": "layers"},
    {"fan_in_fan_out": True, "bias": "all", "lora_dropout": 0.1, "use_qalora": True, "ensure_weight_tying": True},
    {"task_type": "CAUSAL_LM"},
    *({"init_lora_weights": name} for name in (False, "gaussian", "eva", "orthogonal", "mica", "nora")),
]


@pytest.mark.parametrize("options", HONOURED, ids=str)
def test_an_option_takes_effect_as_in_peft(qwen, tmp_path, options):
    trained(wrapped(qwen, **options)).save_pretrained(tmp_path)
    want = logits_of(PeftModel.from_pretrained(base_model(qwen), tmp_path))
    assert_gives(want, qwen, tmp_path, start_as_advised(qwen, tmp_path)[0])


@pytest.mark.parametrize("name", ["pissa", "pissa_niter_4", "olora", "OLoRA"])
def test_an_adapter_of_an_altered_base_is_refused_until_peft_has_converted_it(qwen, tmp_path, name):
    model = wrapped(qwen, init_lora_weights=name)
    model.save_pretrained(tmp_path / "initial")
    trained(model).save_pretrained(tmp_path / "raw")
    with pytest.raises(PostrainError, match=f"init_lora_weights.*{name}.*path_initial_model_for_weight_conversion"):
        start(qwen, tmp_path / "raw")
    want = logits_of(model)
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    assert_gives(want, qwen, tmp_path / "plain", start_as_advised(qwen, tmp_path / "plain")[0])


REFUSED = {
    "use_dora": True,
    "lora_bias": True,
    "bias": "lora_only",
    "modules_to_save": ["norm"],
    "trainable_token_indices": [1, 2],
    "alora_invocation_tokens": [3],
    "layer_replication": [[0, 2], [1, 2]],
    "layers_to_transform": [0, 2],
    "exclude_modules": ["layers.1.self_attn.q_proj"],
    "use_bdlora": variants.BdLoraConfig(["q_proj", "k_proj"], ["v_proj", "o_proj"], nblocks=2),
    "kasa_config": variants.KasaConfig(),
    "velora_config": variants.VeloraConfig(num_groups=4),
    "monteclora_config": variants.MontecloraConfig(),
}


@pytest.mark.parametrize("option", REFUSED)
def test_an_option_that_postrain_cannot_follow_is_refused_by_name(models, tmp_path, option):
    base = models("glm4" if option == "bias" else "qwen", "bf16")  # it has biases
    wrapped(base, **{option: REFUSED[option]}).save_pretrained(tmp_path)
    with pytest.raises(PostrainError, match=f"sets {option}"):
        start(base, tmp_path)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("init_lora_weights", name) for name in ("corda", "astra", "loftq", "lora_ga", "next_years", ["pissa"])),
        ("peft_type", "ADALORA"),
        ("arrow_config", {"top_k": 3}),
        ("use_next_years_lora", True),
        ("next_years_config", {"size": 2}),
        # PEFT would leave the other tensors of the file out.
        ("target_modules", ["q_proj"]),
        ("target_modules", ".*q_proj"),
        ("exclude_modules", ["q_proj"]),
        ("layers_to_transform", 0),
        ("auto_mapping", {"base_model_class": "Qwen3ForCausalLM", "parent_library": "transformers.models.qwen3.x"}),
        *(("r", value) for value in ("4", None, [4], 0, 4.5, True)),
        *(("lora_alpha", value) for value in ("6", None, [6], 0, float("nan"), float("inf"), 10**400)),
        ("use_rslora", "false"),
        ("rank_pattern", {"q_proj": "4"}),
        ("alpha_pattern", {"(": 1}),
        ("alpha_pattern", [1]),
        ("target_modules", "("),
        ("target_modules", [1]),
        ("layers_to_transform", "0"),
    ],
    ids=lambda value: f"{value}"[:20],
)
def test_a_config_with_another_meaning_or_none_is_refused_by_name(qwen, plain, option, value):
    with pytest.raises(PostrainError, match=rf"adapter_config\.json.*\b{option}\b"):
        start(qwen, plain(**{option: value}))


def test_every_option_of_the_installed_peft_has_been_judged():
    from postrain.adapter.options import KNOWN_OPTIONS, KNOWN_PEFT

    assert {each.name for each in fields(LoraConfig)} == KNOWN_OPTIONS
    assert peft.__version__.startswith("{}.{}.".format(*KNOWN_PEFT))


def test_an_unknown_field_is_refused_from_a_later_peft_and_named_otherwise(qwen, plain, capsys):
    start(qwen, plain(peft_version="9.0.0", use_next_years_lora=False, next_years_config=None))
    with pytest.raises(PostrainError, match="sets next_years_scale"):
        start(qwen, plain(peft_version="9.0.0", next_years_scale=2))
    start(qwen, plain(trained_by="me", lora_dropout=0.05))
    output = capsys.readouterr().out
    assert "trained_by" in output
    assert "lora_dropout" in output


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ({"base_model_name_or_path": "someone/qwen-bf16"}, False),
        ({"base_model_name_or_path": "/hub/models--someone--qwen-bf16/snapshots/0123"}, False),
        ({"base_model_name_or_path": None}, False),
        ({"base_model_name_or_path": "someone/qwen-bf16-instruct"}, True),
        ({"base_model_name_or_path": "someone/qwen-bf16", "revision": "early"}, True),
    ],
)
def test_an_adapter_that_names_another_base_gets_a_warning(qwen, plain, capsys, options, warns):
    start(qwen, plain(**options))
    assert ("Warning" in capsys.readouterr().out) == warns


def test_an_alpha_of_one_expert_is_honoured(qwen, tmp_path):
    config = make_config(lora__targets=["experts"])
    spec = spec_for(qwen, config)
    save_adapter(tmp_path, spec, adapter := random_adapter(spec), "tiny")
    edit(tmp_path, alpha_pattern={r"experts\.5\.up_proj": 12})
    for layer in (0, 2):
        adapter[f"model.layers.{layer}.mlp.experts.up_proj.lora_B"][5] *= 2
    torch.testing.assert_close(read_whole(qwen, tmp_path, config)[1], adapter, atol=0, rtol=0)


@pytest.mark.parametrize("layout", ["per_expert", "shared_outer"])
def test_a_target_that_is_wholly_absent_starts_fresh_and_is_named(qwen, plain, capsys, layout):
    config = start(qwen, folder := plain(), lora__expert_layout=layout)
    assert re.search(r"experts.*fresh", capsys.readouterr().out)
    assert_gives(logits_of(PeftModel.from_pretrained(base_model(qwen), folder)), qwen, folder, config)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_parameters": FUSED[:1]}, "part of the target experts"),
        ({"target_parameters": FUSED[1:]}, "part of the target experts"),
        ({"target_modules": "all-linear"}, r"does not cover: .*mlp\.gate\.lora_A.*routers"),
    ],
)
def test_tensors_that_make_up_no_whole_target_are_refused(qwen, tmp_path, options, message):
    wrapped(qwen, **options).save_pretrained(tmp_path)
    with pytest.raises(PostrainError, match=message):
        start(qwen, tmp_path)


def test_a_target_that_the_sampler_would_not_serve_is_not_advised(models, tmp_path):
    wrapped(base := models("glm", "bf16"), target_modules=["o_proj", "wk"]).save_pretrained(tmp_path)
    with pytest.raises(PostrainError, match=r"adapts wk, which lora\.targets cannot include"):
        start(base, tmp_path)


def test_fused_experts_in_the_transposed_layout_of_an_earlier_peft_are_named(qwen, tmp_path):
    model = base_model(qwen)
    for layer in (0, 2):
        model.model.layers[layer].mlp.experts.is_transposed = True  # PEFT then treats them as it did before 0.19
    get_peft_model(model, LoraConfig(target_modules=[], target_parameters=FUSED)).save_pretrained(tmp_path)
    edit(tmp_path, peft_version="0.18.1")
    with pytest.raises(PostrainError, match=r"PEFT before 0\.19"):
        start(qwen, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"), [(dict.clear, "no tensors"), (lambda found: found[max(found)].fill_(torch.nan), "NaN")]
)
def test_bad_values_are_refused_before_a_trainer_reads_them(qwen, plain, change, message):
    path = plain() / "adapter_model.safetensors"
    change(tensors := {key: value.clone() for key, value in load_file(path).items()})
    save_file(tensors, path)
    with pytest.raises(PostrainError, match=message):
        start(qwen, path.parent)


@pytest.mark.parametrize("family", ["glm", "granite"])
def test_an_export_for_peft_starts_a_run_at_twice_the_rank(models, tmp_path, family):
    base = models(family, "bf16")
    spec = spec_for(base, make_config(family))
    adapter = random_adapter(spec)
    stored = StoredAdapter(tmp_path, spec, torch.float32)
    stored.read = adapter.get
    write_for_peft(tmp_path, stored, str(base))
    config, advice = start_as_advised(base, tmp_path)
    assert advice.startswith("lora.rank=8 lora.alpha=12")
    (want,) = reference_for(base).logits([(IDS[:1], IDS[1:])], per_expert_names(spec, adapter), spec.scale)
    assert_gives(want, base, tmp_path, config)


def test_the_adapter_folder_of_a_stored_run_still_loads(models):
    start(models("glm", "experts"), STORED_RUN / "adapter", lora__rank=1, lora__alpha=2.0)
