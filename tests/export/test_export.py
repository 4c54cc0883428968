"""Each export in the program that it is for, against the logprobs of the trainer that saved it at EP 2."""

import json
from functools import cache

import psutil
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from postrain.errors import PostrainError
from postrain.export.command import export
from postrain.models.weights import BaseWeights
from postrain.models.writing import write_model
from postrain.store.run_folder import RunFolder
from tests.support.models import make_config, random_adapter, random_samples, spec_for
from tests.support.ranks import in_process_of, on_trainers
from tests.support.reference import decoded_tensors, reference_for

SAMPLES = random_samples()
TEXTS = [sample.prompt_ids + sample.completion.ids for sample in SAMPLES]


@pytest.fixture(scope="module")
def runs(models, tmp_path_factory):
    @cache
    def run(family, last_expert_only=False):
        folder = RunFolder(tmp_path_factory.mktemp(family))
        base = models(family, "experts")
        config = make_config(family, trainer__workers=2, trainer__ep=2, model__path=str(base), data__train="a|<b>")
        config.lora.expert_layout = "shared_outer" if family == "glm" else "per_expert"
        config.run.dir = str(folder.path)
        config.data.system_prompt = r"${no} \${key}"
        adapter = random_adapter(spec_for(base, config), only="experts" if last_expert_only else None)
        for value in adapter.values() if last_expert_only else ():
            value[:-1] = 0
        folder.begin(config, 0)
        records = ({"prompt_ids": s.prompt_ids, "completion_ids": s.completion.ids, "reward": 0} for s in SAMPLES)
        folder.log_samples(1, records)
        arguments = adapter, folder.checkpoint(1), BaseWeights(base).fingerprint(), SAMPLES
        logprobs = on_trainers("save_and_score", config, base, *arguments)[0]
        return folder.path, torch.tensor([value for sample in logprobs for value in sample])

    return run


def of_completions(logprobs):
    return torch.cat(
        [torch.as_tensor(each)[len(s.prompt_ids) - 1 :] for s, each in zip(SAMPLES, logprobs, strict=True)]
    )


def in_vllm(model, adapter=None, **arguments):
    return of_completions(in_process_of("sampler", "stock_logprobs", (model, adapter, arguments), TEXTS))


@torch.no_grad()
def in_transformers(model):
    tables = (model(torch.tensor([ids])).logits[0].log_softmax(-1) for ids in TEXTS)
    return of_completions([table[range(len(ids) - 1), ids[1:]] for table, ids in zip(tables, TEXTS, strict=True)])


def loaded(folder):
    settings = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = AutoModelForCausalLM.from_pretrained(folder, **settings)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("family", ["glm", "granite"])
def test_stock_vllm_serves_the_adapter(runs, tmp_path, family):
    run, want = runs(family)
    export(run, out := tmp_path / "out", "vllm", with_base=True)
    shared = "--enable-moe-shared-loras" in (out / "README.md").read_text()
    got = in_vllm(out / "base", out, max_lora_rank=8, enable_moe_shared_loras=shared)
    torch.testing.assert_close(got, want, atol=1e-3, rtol=0)
    assert "<b>" not in (out / "README.md").read_text()


@pytest.mark.parametrize("family", ["glm", "granite"])
def test_peft_loads_the_adapter(runs, models, tmp_path, family):
    run, want = runs(family)
    export(run / "checkpoints/step_000001", out := tmp_path / "out", "peft", with_base=True)
    model = loaded(out / "base")
    assert (in_transformers(PeftModel.from_pretrained(loaded(out / "base"), out)) - want).abs().median() < 5e-3
    model.load_state_dict(reference_for(models(family, "experts")).weights({}, 1))  # not rounded to bfloat16
    torch.testing.assert_close(in_transformers(PeftModel.from_pretrained(model, out)), want, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["glm", "granite"])
def test_transformers_loads_the_merged_model(runs, models, tmp_path, family):
    run, want = runs(family)
    export(run, out := tmp_path / "out", "bf16", measure=False)
    pairs = [(sample.prompt_ids, sample.completion.ids) for sample in SAMPLES]
    effect = (torch.cat(reference_for(models(family, "experts")).logprobs(pairs)) - want).abs().median()
    assert (in_transformers(loaded(out)) - want).abs().median() < 0.03 * effect


@pytest.fixture(scope="module")
def measured(runs, tmp_path_factory):
    """A merged model, and what its export changed in the calling process."""
    out = tmp_path_factory.mktemp("measured") / "out"
    return out, in_process_of("trainer", "export_measured", runs("glm")[0], out)


def test_a_measured_merge_leaves_the_calling_process_as_it_was(measured):
    assert measured[1] == []


def test_merged_nvfp4_is_as_close_in_vllm_as_it_reports(runs, models, measured):
    _, want = runs("glm")
    out, _ = measured
    figures = json.loads((out / "merge.json").read_text())
    got = in_vllm(out)
    pairs = [(sample.prompt_ids, sample.completion.ids) for sample in SAMPLES]
    before = torch.cat(reference_for(models("glm", "experts")).logprobs(pairs))
    assert (got - want).abs().mean() == pytest.approx(figures["logprob_error"], abs=1e-3)
    slope = (got - before) @ (want - before) / (want - before).square().sum()
    assert slope == pytest.approx(figures["logprobs_survived"], abs=1e-3)
    assert f"{figures['logprobs_survived']:.0%}" in (out / "README.md").read_text()


def test_an_adapter_on_the_last_expert_changes_that_one_by_the_reported_share(runs, models, tmp_path):
    run, _ = runs("granite", last_expert_only=True)
    export(run, tmp_path / "out", "nvfp4", measure=False)
    before = decoded_tensors(models("granite", "experts"))
    after = decoded_tensors(tmp_path / "out")
    changed = {name for name in before if (before[name] - after[name]).norm() > 1e-3 * before[name].norm()}
    assert changed == {name for name in before if ".experts.7." in name}
    assert 0.7 < json.loads((tmp_path / "out/merge.json").read_text())["weights_survived"] < 1.1


def test_a_folder_in_use_and_a_folder_that_is_no_run_are_refused(runs, tmp_path):
    with pytest.raises(PostrainError, match="already exists"):
        export(runs("glm")[0], runs("glm")[0], "vllm")
    with pytest.raises(PostrainError, match="neither the folder of one run nor a checkpoint"):
        export(tmp_path, tmp_path / "out", "vllm")


def test_a_merge_that_fails_ends_the_measurement_beside_it(runs, tmp_path, monkeypatch):
    run, _ = runs("glm")
    before = set(psutil.Process().children())
    started = set()

    def fail(*_):
        started.update(set(psutil.Process().children()) - before)
        raise PostrainError("The disk is full.")

    monkeypatch.setattr("postrain.export.command.write_model", fail)
    with pytest.raises(PostrainError, match="disk is full"):
        export(run, tmp_path / "out", "bf16")
    assert [child.is_running() for child in started] == [False]
    assert not list(tmp_path.iterdir())


def test_a_merge_that_is_too_large_to_measure_is_written_with_no_process_beside_it(runs, tmp_path, monkeypatch):
    run, _ = runs("glm")
    before = set(psutil.Process().children())
    beside = []

    def write_and_look(*arguments):
        beside.append(set(psutil.Process().children()) - before)
        write_model(*arguments)

    monkeypatch.setattr("postrain.export.command._fits_in_memory", lambda *_: False)
    monkeypatch.setattr("postrain.export.command.write_model", write_and_look)
    assert "The effect on logprobs was not measured." in export(run, tmp_path / "out", "bf16")
    assert beside == [set()]


def test_a_measurement_that_dies_during_the_merge_is_reported(runs, tmp_path, monkeypatch):
    run, _ = runs("glm")
    before = set(psutil.Process().children())

    def kill_the_measurement(*_):
        (child,) = set(psutil.Process().children()) - before
        child.kill()

    monkeypatch.setattr("postrain.export.command.write_model", kill_the_measurement)
    with pytest.raises(PostrainError, match=r"ended by signal 9.*--no-measure"):
        export(run, tmp_path / "out", "bf16")
    assert not list(tmp_path.iterdir())
