"""The sampler against transformers, in float32 and with non-zero adapters."""

from collections import Counter

import pytest
import torch

from postrain.adapter.peft import save_adapter
from postrain.errors import PostrainError
from postrain.memory.footprint import ModelFootprint
from postrain.models.weights import BaseWeights
from postrain.samples import Decoding, Request, Sample
from tests.support.models import make_config, random_adapter, random_samples, rewrite, spec_for
from tests.support.parity import sampling_error
from tests.support.ranks import on_samplers, on_trainers
from tests.support.reference import per_expert_names, reference_for

REQUESTS = [Request(sample.prompt_ids, seed) for seed, sample in enumerate(random_samples() * 2)]
DECODING = Decoding(temperature=0.7, top_p=1.0, max_tokens=12, stop_ids=(256,))


def error(folder, spec, adapter, requests, completions, decoding=DECODING):
    return sampling_error(folder, spec, adapter, requests, completions, decoding)


def assert_matches_transformers(folder, config, tolerance=1e-3):
    spec = spec_for(folder, config)
    adapter = random_adapter(spec)
    ranks = on_samplers("sample_and_audit", config, folder, adapter, REQUESTS, DECODING)
    completions, prefill, _ = ranks[0]
    assert error(folder, spec, adapter, REQUESTS, completions).max() < tolerance
    ids = REQUESTS[0].prompt_ids
    (want,) = reference_for(folder).logprobs([(ids[:1], ids[1:])], per_expert_names(spec, adapter), spec.scale)
    torch.testing.assert_close(torch.tensor(prefill), want, atol=tolerance, rtol=0)
    base = BaseWeights(folder)
    planned = ModelFootprint(config, base.architecture, base.weight_format, gpu=False).rollout_state()
    for others, _, audit in ranks:
        assert others == completions
        assert audit.base_bytes == pytest.approx(planned["packed base"] + planned["unquantized base"], rel=0.02)
        assert all("kv_b_proj" in copy for copy in audit.copies)


@pytest.mark.parametrize(("family", "form"), [("glm", "nvidia"), ("qwen", "nvidia"), ("granite", "experts")])
def test_logprobs_match_transformers(models, family, form):
    assert_matches_transformers(models(family, form), make_config(family))


@pytest.mark.parametrize(("family", "form"), [("qwen", "compressed"), ("granite", "bf16")])
def test_other_checkpoint_forms_match(models, family, form):
    config = make_config(family, rollout__batch_tokens=32, rollout__max_sequences=8)  # prompts are cut into chunks
    assert_matches_transformers(models(family, form), config)


@pytest.mark.parametrize("layout", ["per_expert", "shared_outer"])
@pytest.mark.parametrize("expert_parallel", [False, True])
def test_tensor_parallelism_matches(models, expert_parallel, layout):
    config = make_config(rollout__tp=2, rollout__expert_parallel=expert_parallel, lora__expert_layout=layout)
    assert_matches_transformers(models("glm", "experts"), config)


def test_more_ranks_than_key_value_heads_match(models):
    config = make_config("granite", rollout__tp=4, rollout__expert_parallel=True)
    assert_matches_transformers(models("granite", "all"), config)


class TestOneEngine:
    """Rounds of (adapter, requests, decoding) on one GLM engine, in this order."""

    @pytest.fixture(scope="class")
    def run(self, models):
        folder = models("glm", "experts")
        config = make_config()
        spec = spec_for(folder, config)
        first = random_adapter(spec)
        second = random_adapter(spec, seed=1)
        name = next(iter(spec.factors))
        rounds = {
            "first": (first, REQUESTS, DECODING),
            "swapped": (second, REQUESTS, DECODING),
            "alone": (second, REQUESTS[3:4], DECODING),
            "nucleus": (second, REQUESTS, Decoding(0.6, 0.8, 12, (256,))),
            "stops": (second, REQUESTS * 4, Decoding(1.0, 1.0, 12, tuple(range(0, 261, 9)))),
            "many": (second, [Request([5], seed) for seed in range(2000)], Decoding(0.3, 1.0, 1, ())),
            "missing": ({key: value for key, value in first.items() if key != name}, REQUESTS, DECODING),
            "unknown": (first | {"model.layers.9.mlp.up_proj.lora_A": first[name]}, REQUESTS, DECODING),
            "overflow": ({key: value * 1e30 for key, value in first.items()}, REQUESTS, DECODING),
        } | {target: (random_adapter(spec, only=target), REQUESTS[:4], DECODING) for target in spec.targets}
        results = dict(zip(rounds, on_samplers("sample", config, folder, list(rounds.values()))[0], strict=True))
        return folder, spec, rounds, results

    def errors(self, run, name, adapter=None):
        folder, spec, rounds, results = run
        own, requests, decoding = rounds[name]
        return error(folder, spec, own if adapter is None else adapter, requests, results[name], decoding)

    def test_a_new_adapter_is_served_and_no_cached_prefix_of_the_old_one(self, run):
        assert self.errors(run, "swapped").max() < 1e-3
        assert self.errors(run, "swapped", adapter=run[2]["first"][0]).mean() > 0.05
        assert {completion.policy_version for completion in run[3]["swapped"]} == {1}

    def test_each_target_alone_moves_the_logprobs(self, run):
        for target in run[1].targets:
            assert self.errors(run, target).max() < 1e-3, target
            assert self.errors(run, target, adapter={}).mean() > 1e-2, target

    def test_a_seed_gives_the_same_tokens_in_any_batch(self, run):
        assert run[3]["alone"][0].ids == run[3]["swapped"][3].ids
        assert run[3]["swapped"][3].ids != run[3]["swapped"][11].ids  # the same prompt with another seed

    def test_tokens_are_drawn_with_the_models_probabilities(self, run):
        folder, spec, rounds, results = run
        (logits,) = reference_for(folder).logits([([5], [0])], per_expert_names(spec, rounds["many"][0]), spec.scale)
        counts = Counter(completion.ids[0] for completion in results["many"])
        for probability, token in zip(*(logits[0] / 0.3).softmax(0).topk(10), strict=True):
            assert abs(counts[int(token)] - 2000 * probability) < 4 * (2000 * probability) ** 0.5

    def test_the_trainer_has_a_ratio_of_one_under_temperature_and_top_p(self, run):
        folder, _, rounds, results = run
        assert self.errors(run, "nucleus").max() < 1e-3
        samples = [Sample(r.prompt_ids, c, 1.0) for r, c in zip(REQUESTS, results["nucleus"], strict=True)]
        config = make_config(rollout__temperature=0.6, rollout__top_p=0.8)
        assert on_trainers("metrics", config, folder, rounds["nucleus"][0], samples)[0]["mismatch/abs"] < 1e-5

    def test_every_stop_id_ends_a_completion_and_stays_in_it(self, run):
        endings = set()
        for completion in run[3]["stops"]:
            stops = [token % 9 == 0 for token in completion.ids]
            assert not any(stops[:-1])
            assert completion.finish_reason == ("stop" if stops[-1] else "length")
            endings |= {completion.ids[-1]} if stops[-1] else set()
        assert len(endings) > 3

    def test_faults_are_errors(self, run):
        assert "lacks tensors" in run[3]["missing"]
        assert "model.layers.9.mlp.up_proj.lora_A" in run[3]["unknown"]
        assert "not finite" in run[3]["overflow"]


@pytest.mark.parametrize("layout", ["per_expert", "shared_outer"])
def test_vllms_own_loader_serves_a_saved_adapter(models, tmp_path, layout):
    folder = models("glm", "experts")
    config = make_config(lora__expert_layout=layout)
    spec = spec_for(folder, config)
    save_adapter(tmp_path, spec, random_adapter(spec), "tiny")
    (completions,) = on_samplers("serve_folder", config, folder, tmp_path, REQUESTS)
    assert error(folder, spec, random_adapter(spec), REQUESTS, completions).max() < 1e-3


def test_a_later_turn_computes_only_what_is_new_in_its_context(models):
    folder = models("glm", "experts")
    config = make_config()
    adapter = random_adapter(spec_for(folder, config))
    turn = Request(list(range(20)), 0), Decoding(1.0, 1.0, 5, ())
    (counts,) = on_samplers("tokens_computed_by_turn", config, folder, adapter, *turn, [7, 8, 9])
    assert counts == [20 + 4, 1 + 3 + 4, 1 + 3 + 4]  # a turn's last token is computed in the next


def test_a_sync_that_loses_an_expert_is_caught(models):
    folder = models("qwen", "experts")
    config = make_config("qwen")
    with pytest.raises(PostrainError, match=r"does not hold what was sent for model.layers.0.mlp.experts.down_proj"):
        on_samplers("lose_one_expert", config, folder, random_adapter(spec_for(folder, config)))


def test_the_audit_finds_a_decoded_copy(models):
    (audit,) = on_samplers("audit_with_a_decoded_copy", make_config("granite"), models("granite", "experts"))
    assert len(audit.copies) == 6
    assert audit.bytes["copies of weights"] == 3 * 8 * 3 * 64 * 32 * 2


def test_the_router_bias_keeps_its_precision_in_bfloat16(models, tmp_path):
    """With equal logits the bias alone picks the experts: an adapter on the last two must act, one on the rest not."""

    def flatten_routers(tensors):
        for name in tensors:
            if name.endswith("e_score_correction_bias"):
                tensors[name] = 7 + 0.001 * torch.arange(8)
            elif name.endswith("mlp.gate.weight"):
                tensors[name] = torch.zeros_like(tensors[name])

    folder = rewrite(models("glm", "experts"), tmp_path / "model", flatten_routers)
    config = make_config(model__dtype="bfloat16", lora__targets=["experts"])
    assert on_trainers("chosen_experts", config, folder) == [[6, 7]]
    adapter = {name: 3 * value.bfloat16() for name, value in random_adapter(spec_for(folder, config)).items()}
    masks = (torch.zeros(8), torch.arange(8) < 6, torch.arange(8) >= 6)
    rounds = [
        ({k: v * mask[:, None, None].bfloat16() for k, v in adapter.items()}, REQUESTS, DECODING) for mask in masks
    ]
    ((base, rest, last),) = on_samplers("sample", config, folder, rounds)
    assert [each.logprobs for each in rest] == [each.logprobs for each in base] != [each.logprobs for each in last]


@pytest.mark.parametrize(("family", "tp"), [("glm", 2), ("granite", 1)])
def test_the_reported_routes_are_those_that_the_trainer_chooses_in_float32(models, family, tp):
    folder = models(family, "experts")
    config = make_config(family, rollout__tp=tp, algo__routing_replay=True, rollout__batch_tokens=32)
    config.rollout.max_sequences = 8  # prompts are cut into chunks, and the second half finds them cached
    adapter = random_adapter(spec_for(folder, config))
    (completions,), *_ = on_samplers("sample", config, folder, [(adapter, REQUESTS, DECODING)])
    samples = [Sample(r.prompt_ids, c, 1.0) for r, c in zip(REQUESTS, completions, strict=True)]
    assert [len(sample.completion.routes) for sample in samples] == [len(sample) - 1 for sample in samples]
    (metrics,) = on_trainers("metrics", config, folder, adapter, samples)
    assert metrics["mismatch/routes"] == 0
    assert metrics["mismatch/abs"] < 1e-5
