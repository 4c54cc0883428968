"""How much of the adapter's effect on logprobs a merged model has, by the trainer's own forward pass on the CPU."""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

import postrain
from postrain.config import Config, TrainerConfig, changed
from postrain.errors import PostrainError
from postrain.samples import Completion, Sample
from postrain.store.stored_adapter import StoredAdapter

_MOST_TOKENS = 4096
_LONGEST = 1024
_RESULT_FILE = "logprobs.npy"


def recent_samples(lines: list[dict[str, Any]]) -> list[Sample]:
    """Returns the first samples that fit the budget of tokens, each cut to a length that a CPU can attend over."""
    samples = list[Sample]()
    tokens = 0
    for line in lines:
        prompt = line["prompt_ids"][-_LONGEST // 2 :]
        if (ids := line["completion_ids"][: _LONGEST - len(prompt)]) and tokens < _MOST_TOKENS:
            samples.append(Sample(prompt, Completion(ids, [], "length", 0), 0.0))
            tokens += len(samples[-1])
    return samples


def _logprobs(
    config: Config, model: Path, samples: list[Sample], adapter: StoredAdapter | None, scratch: str
) -> list[np.ndarray]:
    """Returns the samples' logprobs under a model, and then under the model with the adapter, if there is one."""
    from postrain.trainer.trainer import Trainer

    trainer = Trainer(config, model, "cpu", 0, f"file://{scratch}/store")
    results = [np.concatenate(trainer.score(samples))]
    if adapter:
        trainer.lora.fill(lambda factor, _experts: adapter.read(factor.name))
        results.append(np.concatenate(trainer.score(samples)))
    return results


def _score(
    config: Config, base: Path, merged: Path, adapter: StoredAdapter, samples: list[Sample], scratch: str
) -> list[np.ndarray]:
    """Returns the logprobs of the base, of the base with the adapter, and of the merged model."""
    results = _logprobs(config, base, samples, adapter, scratch)
    gc.collect()
    return results + _logprobs(config, merged, samples, None, scratch)


def _score_in_a_new_process(*arguments: Any) -> np.ndarray:
    """Runs `_score` in a child process.

    A trainer on a CPU patches torch.cuda and takes the default process group, which the caller's process must not see.
    multiprocessing would run the caller's script again, unless that guards its main part.
    """
    module_paths = [os.environ.get("PYTHONPATH"), str(Path(postrain.__file__).parents[1])]
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "-1",
        "PYTHONPATH": os.pathsep.join(filter(None, module_paths)),
    }
    with tempfile.TemporaryDirectory() as scratch:
        # -P keeps the working folder, which may be someone else's run, from supplying modules.
        command = [sys.executable, "-P", "-m", __name__, scratch]
        child = subprocess.run(command, input=pickle.dumps(arguments), env=environment, capture_output=True)
        if child.returncode:
            last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            cause = last_words if child.returncode > 0 else f"ended by signal {-child.returncode}"
            raise PostrainError(f"Measuring the merged model failed ({cause}). --no-measure exports without that.")
        return np.load(Path(scratch) / _RESULT_FILE)


def measure(
    config: Config, base: Path, merged: Path, adapter: StoredAdapter, samples: list[Sample]
) -> dict[str, float]:
    """Compares the merged model with the trained one, in float32, so that the pass's rounding is not the merge's."""
    config = changed(config, {"model.dtype": "float32"})
    config.trainer = TrainerConfig(micro_batch_tokens=_LONGEST)
    before, trained, written = _score_in_a_new_process(config, base, merged, adapter, samples)
    effect = trained - before
    figures = {
        "logprob_tokens": len(effect),
        "logprob_effect": float(abs(effect).mean()),
        "logprob_error": float(abs(written - trained).mean()),
    }
    return figures | (
        {"logprobs_survived": float((written - before) @ effect / (effect @ effect))} if effect.any() else {}
    )


if __name__ == "__main__":
    config, base, merged, adapter, samples = pickle.load(sys.stdin.buffer)
    np.save(Path(sys.argv[1]) / _RESULT_FILE, _score(config, base, merged, adapter, samples, sys.argv[1]))
    dist.destroy_process_group()
