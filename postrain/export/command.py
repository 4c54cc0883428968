"""From a run or one of its checkpoints to a folder that another program loads."""

import math
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

import psutil
import torch

from postrain.errors import PostrainError
from postrain.export import effect
from postrain.export.adapters import write_for_peft, write_for_vllm
from postrain.export.card import model_card, verdict
from postrain.export.merge import Merge
from postrain.hydra_config import saved_config
from postrain.models.sibling_scales import factor_multipliers, unfusable
from postrain.models.weights import BaseWeights
from postrain.models.writing import require_empty, write_model
from postrain.nvfp4.formats import FP8
from postrain.orchestrator.model_info import ModelInfo
from postrain.store.checkpoints import read_manifest
from postrain.store.run_folder import RunFolder, run_and_checkpoint
from postrain.store.stored_adapter import StoredAdapter
from postrain.support.files import staged, write_json
from postrain.support.heap import return_free_memory
from postrain.support.progress import progress

MERGED = ("bf16", "nvfp4")
_HOST = torch.device("cpu")
_DIFFERENT_SCALES = (
    "In this base, matrices that vLLM fuses have different global scales. vLLM applies one to all, and so serves "
    "another model than was trained. `python -m postrain export --with-base` writes a base that it serves correctly."
)
_FP8 = (
    "This base has FP8 weights, whose inputs vLLM rounds to FP8, which training did not do. "
    "`python -m postrain export --with-base` writes a base that has them in bfloat16."
)
_NO_CODE = "vLLM needs the base model's .py files, which postrain does not download. Copy them beside config.json."
_NO_LORA = (
    "vLLM's class for this multimodal model takes no adapters. To serve the trained model, export it as nvfp4 or bf16."
)


def _fits_in_memory(base: BaseWeights, form: str) -> bool:
    """Says whether there is room to measure a merge, for which the trainer holds unquantized weights in float32."""
    sizes = (
        math.prod(shape) * (0.6 if form == "nvfp4" and base.is_packed(name) else 4)
        for name, shape in base.shapes.items()
    )
    return sum(sizes) < psutil.virtual_memory().available / 2


def _write(base: BaseWeights, folder: Path, merge: Merge) -> None:
    with progress("Writing the model", merge.tally):
        write_model(base, folder, merge.weights())
    return_free_memory()


def export(source: Path, destination: Path, form: str, with_base: bool = False, measure: bool = True) -> list[str]:
    """Writes the adapter of a run or a checkpoint to the new folder `destination`, and returns notes for the user.

    `form` is `vllm` or `peft` for the adapter alone, and then `with_base` also writes the base that it was trained on.
    It is `bf16` or `nvfp4` for a model with the adapter merged in, and then `measure` compares that model's logprobs
    with the trained one's.
    """
    require_empty(destination)
    run, checkpoint = run_and_checkpoint(source)
    with closing(effect.Scorer()) if measure and form in MERGED else nullcontext() as scorer:
        return _export(run, checkpoint, destination, form, with_base, scorer)


def _export(
    run: RunFolder, checkpoint: Path, destination: Path, form: str, with_base: bool, scorer: effect.Scorer | None
) -> list[str]:
    config = saved_config(run.config)
    manifest = read_manifest(checkpoint)
    if config.model.layers:
        raise PostrainError(f"{run.path} trained only the model's first {config.model.layers} layers.")
    model = ModelInfo(config)
    base = model.fetch()
    spec = model.spec
    step = manifest.progress.step
    spec.require_settings(manifest.lora, checkpoint)
    model.require_base_of(checkpoint, manifest, base.fingerprint())
    adapter = StoredAdapter(checkpoint, spec, getattr(torch, config.model.dtype))
    base_name = config.model.path
    with staged(destination) as draft:
        if form in MERGED:
            merge = Merge(base, adapter, nvfp4=form == "nvfp4")
            write = partial(_write, base, draft, merge)
            measured = {}
            if scorer and step in run.sample_files() and _fits_in_memory(base, form):
                samples = effect.recent_samples(run.read_samples(step))
                measured = scorer.measure(config, base.folder, adapter, samples, draft, write)
            else:
                if scorer:
                    scorer.close()
                write()
            figures = merge.figures() | measured
            write_json(draft / "merge.json", figures)
            notes = verdict(figures) + ["The effect on logprobs was not measured."] * (not measured)
        else:
            draft.mkdir()
            notes = []
            experts = range(base.architecture.experts.count)
            multipliers = factor_multipliers(base, experts, spec.layers, _HOST) if form == "vllm" else {}
            if with_base:
                base_name = str(destination / "base")
                _write(base, draft / "base", Merge(base, None, form == "vllm" and base.quantized))
            elif config.model.quantize or (form == "peft" and base.quantized):
                notes = [
                    "This adapter was trained on NVFP4 weights, and gives other logprobs on the unquantized model. "
                    "`python -m postrain export --with-base` writes the base that it was trained on."
                ]
            else:
                notes = [_DIFFERENT_SCALES] * bool(multipliers or unfusable(base))
                notes += [_FP8] * (FP8 in base.matrix_formats().values())
            if form == "peft":
                write_for_peft(draft, adapter, base_name)
            else:
                write_for_vllm(draft, adapter, base_name, multipliers if with_base else {})
                notes += [_NO_LORA] * (not base.architecture.naming.vllm_takes_adapters)
        if form in MERGED and base.architecture.naming.vllm_needs_code and not any(draft.glob("*.py")):
            notes.append(_NO_CODE)
        metrics = next((line for line in run.read_metrics() if line["step"] == step), {"step": step})
        card = model_card(form, config, spec, "./base" if with_base else base_name, metrics, notes)
        (draft / "README.md").write_text(card, encoding="utf-8")
    return notes
