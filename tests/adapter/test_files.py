import copy
import json
import pickle
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from postrain.adapter.peft import AdapterFile, save_adapter
from postrain.adapter.spec import Shard
from postrain.errors import PostrainError
from tests.support.models import make_config, random_adapter, spec_for
from tests.support.reference import per_expert_names, reference_for


@pytest.fixture
def spec(models):
    return spec_for(models("glm", "experts"), make_config())


def read_whole(folder, spec):
    file = AdapterFile(folder, spec)
    return {name: file.read(factor, range(8)) for name, factor in spec.factors.items()}


def test_the_file_has_pefts_per_expert_names(spec, tmp_path):
    save_adapter(tmp_path, spec, random_adapter(spec), "tiny")
    stored = load_file(tmp_path / "adapter_model.safetensors")
    torch.testing.assert_close(stored, per_expert_names(spec, random_adapter(spec)), atol=0, rtol=0)


def test_a_shared_outer_file_starts_either_layout(models, spec, tmp_path):
    shared = spec_for(models("glm", "experts"), make_config(lora__expert_layout="shared_outer"))
    adapter = random_adapter(shared)
    save_adapter(tmp_path, shared, adapter, "tiny")
    for reader in (shared, spec):
        got = per_expert_names(reader, read_whole(tmp_path, reader))
        torch.testing.assert_close(got, per_expert_names(shared, adapter), atol=0, rtol=0)


def test_pefts_own_fused_expert_file_gives_pefts_logits(models, tmp_path):
    folder = models("qwen", "bf16")
    reference = reference_for(folder)
    spec = spec_for(folder, make_config("qwen", lora__targets=["q_proj", "experts"]))
    model = copy.deepcopy(reference.model)
    model.load_state_dict(reference.weights({}, 1))
    torch.manual_seed(0)
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = LoraConfig(
        r=4, lora_alpha=6, target_modules=["q_proj"], target_parameters=experts, init_lora_weights=False
    )
    model = get_peft_model(model, config)
    model.save_pretrained(tmp_path)
    ids = list(range(20))
    want = model(torch.tensor([ids])).logits[0, :-1]
    (got,) = reference.logits([(ids[:1], ids[1:])], per_expert_names(spec, read_whole(tmp_path, spec)), spec.scale)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
    assert (want - reference.logits([(ids[:1], ids[1:])])[0]).abs().mean() > 0.01


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, config, key: tensors.pop(key), "lacks tensors"),
        (lambda tensors, config, key: tensors.update(stray=torch.ones(1)), "does not cover: stray"),
        (lambda tensors, config, key: tensors.update({key: torch.ones(4, 3)}), r"has shape \[4, 3\]"),
        (lambda tensors, config, key: tensors[key].fill_(torch.nan), "holds NaN"),
        (lambda tensors, config, key: config.update(lora_alpha=12), "Set lora.alpha=12"),
        (lambda tensors, config, key: config.update(use_rslora=True), "use_rslora"),
        (lambda tensors, config, key: config.update(rank_pattern={"o_proj": 1}), "o_proj.* at rank 1.*rank_pattern"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(spec, tmp_path, change, message):
    save_adapter(tmp_path, spec, random_adapter(spec), "tiny")
    weights = tmp_path / "adapter_model.safetensors"
    settings = tmp_path / "adapter_config.json"
    tensors = {k: v.clone() for k, v in load_file(weights).items()}
    config = json.loads(settings.read_text())
    change(tensors, config, min(tensors))
    save_file(tensors, weights)
    settings.write_text(json.dumps(config))
    with pytest.raises(PostrainError, match=message):
        read_whole(tmp_path, spec)


def test_shards_that_repeat_an_expert_block_are_refused(spec):
    adapter = random_adapter(spec)
    halves = {name: value[:4] for name, value in adapter.items() if spec.factors[name].per_expert}
    with pytest.raises(PostrainError, match=r"from expert 0, .* from expert 0"):
        spec.assemble([Shard(adapter | halves), Shard(halves)])


def blocks(cuts):
    return [range(start, stop) for start, stop in pairwise(sorted({0, *cuts, 8}))]


@given(st.booleans(), st.sets(st.integers(1, 7)), st.sets(st.integers(1, 7)), st.integers(0, 3), st.randoms())
def test_any_split_by_expert_and_stage_reshards_to_any_other(models, tmp_path_factory, shared, ours, theirs, cut, rng):
    layout = "shared_outer" if shared else "per_expert"
    spec = spec_for(
        models("glm", "experts"), make_config(lora__expert_layout=layout, lora__targets=["o_proj", "experts"])
    )
    adapter = random_adapter(spec)
    folder = tmp_path_factory.mktemp("resharded")

    def part(factors, experts):
        return {n: adapter[n][experts.start : experts.stop] if f.per_expert else adapter[n] for n, f in factors.items()}

    shards = [
        Shard(part({n: f for n, f in spec.factors_of(stage).items() if f.per_expert or not own.start}, own), own.start)
        for stage in (range(cut), range(cut, 4))
        for own in blocks(ours)
    ]
    shards = [pickle.loads(pickle.dumps(shard)) for shard in rng.sample(shards, len(shards)) if shard.tensors]
    save_adapter(folder, spec, spec.assemble(shards), "tiny")
    file = AdapterFile(folder, spec)
    for experts in blocks(theirs):
        for got in (spec.assemble(shards, experts), {n: file.read(f, experts) for n, f in spec.factors.items()}):
            assert all(torch.equal(got[name], value) for name, value in part(spec.factors, experts).items())
    for wrong in (shards[1:], shards + shards[:1]):
        with pytest.raises(PostrainError, match="trainer"):
            spec.assemble(wrong)
