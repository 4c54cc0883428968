"""No result and no file depends on the parallel layout."""

import re
import shutil

import pytest
import torch

from postrain.adapter.peft import save_adapter
from postrain.errors import PostrainError
from postrain.orchestrator.warm_start import find_warm_start
from tests.support.models import make_config, random_adapter, random_samples, spec_for
from tests.support.ranks import on_trainers

LAYOUTS = {  # workers, tp, ep, pp
    "one": (1, 1, 1, 1),
    "dp2": (2, 1, 1, 1),
    "ep2": (2, 1, 2, 1),
    "ep4": (4, 1, 4, 1),
    "tp2": (2, 2, 1, 1),
    "pp2": (2, 1, 1, 2),
    "tp2-ep2": (2, 2, 2, 1),
    "tp2-ep2-pp2": (4, 2, 2, 2),
}
BATCHES = [random_samples(seed=seed) for seed in range(4)]


def config_at(layout, **overrides):
    sizes = dict(zip(("trainer__workers", "trainer__tp", "trainer__ep", "trainer__pp"), LAYOUTS[layout], strict=True))
    # The clipping bites. With the usual epsilon, Adam would blow the rounding of near-zero gradients up to full steps.
    return make_config(**sizes, **{"optim__max_grad_norm": 0.05, "optim__eps": 1e-5} | overrides)


def assert_close(got, want, tolerance):
    assert got.keys() == want.keys()
    for name in want:
        assert (got[name] - want[name]).norm() <= tolerance * want[name].norm(), name


@pytest.fixture(scope="module")
def folder(models):
    return models("glm", "experts")


@pytest.fixture(scope="module")
def adapter(folder):
    return random_adapter(spec_for(folder, make_config()))


@pytest.fixture(scope="module")
def alone(folder, adapter):
    return on_trainers("one_step", config_at("one"), folder, adapter, BATCHES[0])[0]


@pytest.mark.parametrize("layout", list(LAYOUTS)[1:])
def test_gradients_norm_and_update_equal_one_workers(folder, adapter, alone, layout):
    assert alone["metrics"]["grad_norm"] > 0.5
    for got in on_trainers("one_step", config_at(layout), folder, adapter, BATCHES[0]):
        torch.testing.assert_close(torch.cat(got["logits"]), torch.cat(alone["logits"]), atol=1e-5, rtol=0)
        assert got["metrics"] == pytest.approx(alone["metrics"], rel=1e-5)
        assert_close(got["gradients"], alone["gradients"], 1e-5)
        torch.testing.assert_close(got["adapter"], alone["adapter"], atol=1e-5, rtol=0)


def test_the_update_is_adamws(adapter, alone):
    parameters = {name: torch.nn.Parameter(value.clone()) for name, value in adapter.items()}
    for name, parameter in parameters.items():
        parameter.grad = alone["gradients"][name].clone()
    torch.nn.utils.clip_grad_norm_(parameters.values(), 0.05)
    torch.optim.AdamW(parameters.values(), lr=1e-2, betas=(0.9, 0.98), eps=1e-5, weight_decay=0).step()
    torch.testing.assert_close(alone["adapter"], {name: value.detach() for name, value in parameters.items()})


@pytest.fixture(scope="module")
def straight(folder, adapter, tmp_path_factory):
    """For a layout: the state after four steps, and the checkpoint from after two."""
    runs = {}

    def run(layout):
        if layout not in runs:
            saved = tmp_path_factory.mktemp(layout)
            options = {"adapter": adapter, "save": saved, "save_after": 2}
            runs[layout] = on_trainers("train", config_at(layout), folder, BATCHES, options)[0], saved
        return runs[layout]

    return run


@pytest.mark.parametrize(("saved_at", "resumed_at"), zip(LAYOUTS, [*LAYOUTS, "one"][1:], strict=True))
def test_a_run_resumed_at_another_layout_continues_to_rounding(folder, straight, saved_at, resumed_at):
    want, saved = straight(saved_at)
    for got in on_trainers("train", config_at(resumed_at), folder, BATCHES[2:], {"resume": saved}):
        assert_close(got["adapter"], want["adapter"], 1e-5)
        assert_close(got["moment"], want["moment"], 1e-4)


@pytest.mark.parametrize("layout", ["one", "ep2", "tp2-ep2-pp2"])
def test_a_run_resumed_at_the_same_layout_continues_bit_for_bit(folder, straight, layout):
    want, saved = straight(layout)
    got = on_trainers("train", config_at(layout), folder, BATCHES[2:], {"resume": saved})[0]
    assert_close(got["adapter"], want["adapter"], 0)
    assert_close(got["moment"], want["moment"], 0)


@pytest.fixture(scope="module")
def numbered(folder, adapter, tmp_path_factory):
    """Expert e holds e + 1, as a checkpoint saved at EP 2 and as a PEFT folder."""
    values = {name: torch.arange(1.0, len(v) + 1)[:, None, None].expand_as(v).clone() for name, v in adapter.items()}
    checkpoint = tmp_path_factory.mktemp("numbered")
    peft = tmp_path_factory.mktemp("peft")
    on_trainers("train", config_at("ep2"), folder, [], {"adapter": values, "save": checkpoint})
    save_adapter(peft, spec_for(folder, make_config()), values, "tiny")
    return {"checkpoint": checkpoint, "peft": peft}


@pytest.mark.parametrize(
    ("source", "layout"),
    [
        ("checkpoint", "one"),
        ("checkpoint", "dp2"),
        ("checkpoint", "ep2"),
        ("checkpoint", "ep4"),
        ("peft", "tp2-ep2-pp2"),
    ],
)
def test_a_warm_start_gives_every_rank_its_own_experts(folder, numbered, source, layout):
    for rank in on_trainers("train", config_at(layout), folder, [], {"warm_start": numbered[source]}):
        for name, value in rank["local"].items():
            want = [expert + 1 for expert in rank["experts"]] if ".experts." in name else [1]
            assert [matrix.unique().item() for matrix in value] == want, name


@pytest.fixture(scope="module")
def attention_only(folder, tmp_path_factory):
    """An adapter, as a checkpoint and as a PEFT folder."""
    config = config_at("one", lora__targets=["attention"])
    values = random_adapter(spec_for(folder, config), seed=1)
    checkpoint = tmp_path_factory.mktemp("attention")
    peft = tmp_path_factory.mktemp("peft")
    on_trainers("train", config, folder, [], {"adapter": values, "save": checkpoint})
    save_adapter(peft, spec_for(folder, config), values, "tiny")
    return values, checkpoint, peft


def test_absent_targets_start_as_in_a_new_run_and_learn_whatever_ran_before(folder, adapter, attention_only):
    values, *starts = attention_only
    config = config_at("ep2", run__seed=5)
    fresh = on_trainers("train", config_at("one", run__seed=5), folder, [], {})[0]["adapter"]
    for results in on_trainers("warm_start_after_another_job", config, folder, adapter, starts, BATCHES[0]):
        for got in results:
            assert_close(got["start"]["adapter"], fresh | values, 0)
            assert all(value.any() for value in got["adapter"].values())


def test_a_checkpoint_starts_a_run_with_more_targets_but_not_with_fewer(folder, attention_only, capsys):
    def start(**overrides):
        config = make_config(lora__init_from=str(attention_only[1]), **overrides)
        assert find_warm_start(config, spec_for(folder, config)).folder == attention_only[1]

    start(lora__targets=["attention", "experts"], lora__expert_layout="shared_outer")
    assert re.search("experts.*fresh", capsys.readouterr().out)
    with pytest.raises(PostrainError, match=r"Set lora.rank=4 lora.targets=\[experts,kv_a_proj_with_mqa,o_proj,q_a"):
        start(lora__targets=["o_proj", "experts"], lora__rank=8)


def test_one_expert_block_on_every_rank_is_caught_by_name(folder, numbered):
    message = r"rank 1, expert 4 of adapter/model.layers.1.mlp.experts.gate_proj.lora_A is not .* holds expert 0"
    with pytest.raises(PostrainError, match=message):
        on_trainers("resume_with_the_first_block_everywhere", config_at("ep2"), folder, numbered["checkpoint"])


def test_a_shared_factor_is_the_same_on_all_ranks_after_six_steps(folder):
    config = config_at("ep2", lora__expert_layout="shared_outer")
    first, second = on_trainers("train", config, folder, BATCHES + BATCHES[:2], {})
    shared = [name for name, factor in spec_for(folder, config).factors.items() if not factor.per_expert]
    assert any(".experts." in name for name in shared)
    for name in shared:
        assert torch.equal(first["start"]["local"][name], second["start"]["local"][name]), name
        assert torch.equal(first["local"][name], second["local"][name]), name
        assert not torch.equal(first["local"][name], first["start"]["local"][name]), name


def test_a_fresh_adapter_is_the_same_at_every_layout(folder):
    one, split = (on_trainers("train", config_at(layout), folder, [], {})[0] for layout in ("one", "tp2-ep2-pp2"))
    assert_close(split["adapter"], one["adapter"], 0)


@pytest.mark.parametrize("damage", ["flip", "truncate", "remove", "edit", "version"])
def test_a_damaged_checkpoint_is_refused(numbered, tmp_path, damage):
    from postrain.store.checkpoints import read_manifest

    copy = shutil.copytree(numbered["checkpoint"], tmp_path / "copy")
    read_manifest(copy)
    shard = max(copy.glob("*.safetensors"))
    manifest = copy / "checkpoint.json"
    content = shard.read_bytes()
    text = manifest.read_text()
    named = {
        "flip": lambda: shard.write_bytes(content[:-1] + bytes([content[-1] ^ 1])) and shard.name,
        "truncate": lambda: shard.write_bytes(content[:-9]) and shard.name,
        "remove": lambda: shard.unlink() or shard.name,
        "edit": lambda: manifest.write_text(text.replace('"step": 0', '"step": 1')) and "checkpoint.json is damaged",
        "version": lambda: manifest.write_text(text.replace('version": 1', 'version": 99')) and "format 99",
    }[damage]()
    with pytest.raises(PostrainError, match=named):
        read_manifest(copy)
