"""How much of the adapter's effect on logprobs a merged model has, by the trainer's own forward pass on the CPU."""

import gc
import io
import logging
import os
import tempfile
import warnings
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from postrain.config import Config, TrainerConfig, changed
from postrain.export.stored import StoredAdapter
from postrain.samples import Completion, Sample

_MOST_TOKENS, _LONGEST = 4096, 1024


def recent_samples(lines: list[dict[str, Any]]) -> list[Sample]:
    """The first that fit the budget, each cut to a length that a CPU can attend over."""
    samples, tokens = list[Sample](), 0
    for line in lines:
        prompt = line["prompt_ids"][-_LONGEST // 2 :]
        if (ids := line["completion_ids"][: _LONGEST - len(prompt)]) and tokens < _MOST_TOKENS:
            samples.append(Sample(prompt, Completion(ids, [], "length", 0), 0.0))
            tokens += len(samples[-1])
    return samples


def _logprobs(
    config: Config, model: Path, samples: list[Sample], adapter: StoredAdapter | None, scratch: str
) -> list[np.ndarray]:
    """Without the adapter, and then with it."""
    from postrain.trainer.trainer import Trainer

    trainer = Trainer(config, model, "cpu", 0, f"file://{scratch}/store")
    results = [np.concatenate(trainer.score(samples))]
    if adapter:
        trainer.lora.fill(lambda factor, _experts: adapter.read(factor.name))
        results.append(np.concatenate(trainer.score(samples)))
    return results


def measure(
    config: Config, base: Path, merged: Path, adapter: StoredAdapter, samples: list[Sample]
) -> dict[str, float]:
    """In float32, so that rounding in the pass does not count as the merge's."""
    config = changed(config, {"model.dtype": "float32"})
    config.trainer = TrainerConfig(micro_batch_tokens=_LONGEST)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    with (
        tempfile.TemporaryDirectory() as scratch,
        warnings.catch_warnings(action="ignore"),
        redirect_stderr(io.StringIO()),
    ):
        before, trained = _logprobs(config, base, samples, adapter, scratch)
        gc.collect()
        (written,) = _logprobs(config, merged, samples, None, scratch)
        dist.destroy_process_group()
    effect = trained - before
    figures = {
        "logprob_tokens": len(effect),
        "logprob_effect": float(abs(effect).mean()),
        "logprob_error": float(abs(written - trained).mean()),
    }
    return figures | (
        {"logprobs_survived": float((written - before) @ effect / (effect @ effect))} if effect.any() else {}
    )
