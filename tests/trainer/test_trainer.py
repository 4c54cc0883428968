import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from postrain.adapter.peft import save_adapter
from postrain.errors import PostrainError
from postrain.samples import Completion, Sample
from postrain.trainer.packing import build_pack, plan_packs
from tests.support.models import make_config, random_adapter, random_samples, spec_for
from tests.support.ranks import on_trainers


def test_master_weights_do_not_undo_a_warm_start_in_bfloat16(models, tmp_path):
    folder = models("glm", "experts")
    config = make_config(model__dtype="bfloat16", optim__lr=0.0)
    spec = spec_for(folder, config)
    adapter = {name: value.bfloat16() for name, value in random_adapter(spec).items()}
    save_adapter(tmp_path, spec, adapter, "tiny")
    (got,) = on_trainers("train", config, folder, [random_samples()], {"warm_start": tmp_path})
    assert all(moment.any() for moment in got["moment"].values())
    assert all(torch.equal(got["adapter"][name], value.float()) for name, value in adapter.items())


@pytest.mark.parametrize("family", ["qwen", "glm"])
def test_gradients_do_not_depend_on_micro_batches_shared_prompts_or_skipping(models, family):
    folder = models(family, "experts")
    config = make_config(family, trainer__micro_batch_tokens=999)
    samples = random_samples(((4, 1), (None, 9), (None, 3), (4, 9), (490, 12), (None, 12), (None, 12)))
    samples[1] = replace(samples[1], advantage=0.0)
    adapter = random_adapter(spec_for(folder, config))
    plain = {"trainer.share_prompts": False, "trainer.skip_zero_advantage": False}
    changes = [plain, {}, *({"trainer.micro_batch_tokens": size} for size in (520, 12, 1))]
    (((want, whole), *others),) = on_trainers("gradients_under", config, folder, adapter, samples, changes)
    assert whole["skipped_share"] == 0
    for gradients, metrics in others:
        torch.testing.assert_close(gradients, want, atol=1e-6, rtol=1e-4)
        assert metrics["skipped_share"] == pytest.approx(9 / 58)


def test_an_update_keeps_no_copy_of_a_token_for_each_expert_and_computes_its_logits_once(models):
    folder = models("glm", "experts")
    config = make_config(trainer__micro_batch_tokens=999, trainer__recompute=False)
    adapter = random_adapter(spec_for(folder, config))
    ((kept, logits),) = on_trainers("kept_inputs_and_logits", config, folder, adapter, random_samples())
    assert kept
    assert not any(kept)
    assert logits == sum(len(sample.completion.ids) for sample in random_samples())


def test_a_replica_without_samples_takes_part(models):
    folder = models("glm", "experts")
    samples = random_samples()[:1]
    adapter = random_adapter(spec_for(folder, make_config()))
    configs = make_config(), make_config(trainer__workers=2, trainer__ep=2)
    one, two = (on_trainers("metrics", config, folder, adapter, samples)[0] for config in configs)
    assert two == pytest.approx(one, rel=1e-5)


def test_a_nan_logprob_shows_in_the_metrics_and_leaves_the_state_alone(models):
    folder = models("granite", "experts")
    config = make_config("granite")
    adapter = random_adapter(spec_for(folder, config))
    first, *others = random_samples()
    bad = replace(first, completion=replace(first.completion, logprobs=[math.nan] * len(first.completion.ids)))
    (got,) = on_trainers("train_once", config, folder, adapter, [bad, *others])
    assert math.isnan(got["metrics"]["loss"])
    assert got["metrics"]["updates"] == 0
    torch.testing.assert_close(got["adapter"], adapter, atol=0, rtol=0)
    assert not any(moment.any() for moment in got["moment"].values())


@given(
    st.lists(st.tuples(st.none() | st.integers(1, 30), st.integers(1, 30)), max_size=20),
    st.integers(1, 100),
    st.integers(1, 4),
    st.integers(1, 4),
    st.booleans(),
)
def test_packs_hold_every_completion_token_once_after_its_own_context(lengths, limit, replicas, multiple, share):
    samples = random_samples([(3, 2), *lengths])
    plan = plan_packs(samples, limit, replicas, share)
    assert len({len(packs) for packs in plan}) == 1
    packs = [build_pack(samples, trees, share, multiple, torch.device("cpu")) for packs in plan for trees in packs]
    assert sorted(index for pack in packs for index in pack.indices) == list(range(len(samples)))
    for pack in packs:
        assert len(pack.indices) <= 1 or pack.real_tokens <= limit
        parts = [part.tolist() for part in pack.input_ids[0].split([segment.length for segment in pack.segments])]
        contexts = [
            [token for earlier in segment.after for token in parts[earlier]] + own[: i + 1]
            for segment, own in zip(pack.segments, parts, strict=True)
            for i in range(len(own))
        ]
        assert len(contexts) % multiple == 0 < len(contexts) == pack.input_ids.shape[1]
        assert pack.copies.sum() == sum(len(sample) - 1 for sample in pack.samples)
        assert pack.depths.tolist() == [len(context) - 1 for context in contexts]
        got = [[*contexts[at], label] for at, label in zip(pack.positions.tolist(), pack.labels.tolist(), strict=True)]
        assert got == [
            s.prompt_ids + s.completion.ids[: i + 1] for s in pack.samples for i in range(len(s.completion.ids))
        ]


@given(st.lists(st.integers(1, 60), max_size=80), st.integers(1, 100), st.integers(1, 4))
def test_the_packs_are_the_fewest_for_which_filling_the_lightest_one_works(sizes, limit, replicas):
    def fits(count):
        packs = [[] for _ in range(count)]
        for size in sorted(sizes, reverse=True):
            min(packs, key=sum).append(size)
        return all(len(pack) == 1 or sum(pack) <= limit for pack in packs)

    samples = [Sample([0] * size, Completion([0], [], "stop", 0), 0.0) for size in sizes]
    each = len(plan_packs(samples, limit, replicas, share=False)[0])
    assert fits(each * replicas)
    assert each == 1 or not fits((each - 1) * replicas)


@pytest.mark.parametrize("tp", [1, 2])
def test_sparse_kernels_are_asked_for_in_every_layer_and_may_not_fall_back(models, tp):
    config = make_config(trainer__workers=tp, trainer__tp=tp, trainer__micro_batch_tokens=999)
    config.trainer.share_prompts = False  # or an indexer would be asked once for each segment
    reached, message = on_trainers("sparse_hooks_reached", config, models("glm", "experts"), random_samples())[0]
    assert reached.count("run_fused_qk_topk") == 2  # the layers with an indexer
    assert reached.count("run_fused_absorbed_sparse_attention") == 4
    assert "trainer.fused_kernels=false" in message


def test_a_save_that_fails_in_the_background_is_reported(models, tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(PostrainError, match=r"Could not save .*step_000001"):
        on_trainers("save_onto_a_file", make_config("granite"), models("granite", "experts"), tmp_path / "taken")
