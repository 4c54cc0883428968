"""How much of the adapter's effect on logprobs a merged model has, by the trainer's own forward pass on the CPU."""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

import postrain
from postrain.compat.megatron_import import hide_unused_libraries
from postrain.config import Config, TrainerConfig, changed
from postrain.errors import PostrainError
from postrain.samples import Completion, Sample
from postrain.store.stored_adapter import StoredAdapter
from postrain.support.importing import lasting_imports

_MOST_TOKENS = 4096
_LONGEST = 1024
_JOB_FILE = "job.pickle"
_LOG_FILE = "errors.log"
_RESULT_FILE = "logprobs.npy"
_WRITTEN = b"written"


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
    config: Config, model: Path, samples: list[Sample], adapter: StoredAdapter | None, scratch: Path
) -> list[np.ndarray]:
    """Returns the samples' logprobs under a model, and then under the model with the adapter, if there is one."""
    from postrain.trainer.trainer import Trainer

    trainer = Trainer(config, model, "cpu", 0, f"file://{scratch}/store")
    results = [np.concatenate(trainer.score(samples))]
    if adapter:
        trainer.lora.fill(lambda factor, _experts: adapter.read(factor.name))
        results.append(np.concatenate(trainer.score(samples)))
    return results


def _score(scratch: Path) -> None:
    """Saves the logprobs of the base, of the base with the adapter, and then of the merged model, once that exists."""
    with lasting_imports():
        hide_unused_libraries()
        import postrain.trainer.trainer  # noqa: F401

    config, base, merged, adapter, samples = pickle.loads((scratch / _JOB_FILE).read_bytes())
    results = _logprobs(config, base, samples, adapter, scratch)
    gc.collect()
    if sys.stdin.buffer.read() == _WRITTEN:  # or the parent has died
        np.save(scratch / _RESULT_FILE, results + _logprobs(config, merged, samples, None, scratch))
    dist.destroy_process_group()


def _start_child(scratch: Path) -> subprocess.Popen[bytes]:
    """Runs `_score` in a new process.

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
    # -P keeps the working folder, which may be someone else's run, from supplying modules.
    command = [sys.executable, "-P", "-m", __name__, str(scratch)]
    with (scratch / _LOG_FILE).open("wb") as log:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=log, env=environment)


def _figures(child: subprocess.Popen[bytes], scratch: Path) -> dict[str, float]:
    child.communicate(_WRITTEN)
    if child.returncode:
        last_words = (scratch / _LOG_FILE).read_text(errors="replace").strip().rpartition("\n")[2]
        cause = last_words if child.returncode > 0 else f"ended by signal {-child.returncode}"
        raise PostrainError(f"Measuring the merged model failed ({cause}). --no-measure exports without that.")
    before, trained, written = np.load(scratch / _RESULT_FILE)
    effect = trained - before
    figures = {
        "logprob_tokens": len(effect),
        "logprob_effect": float(abs(effect).mean()),
        "logprob_error": float(abs(written - trained).mean()),
    }
    return figures | (
        {"logprobs_survived": float((written - before) @ effect / (effect @ effect))} if effect.any() else {}
    )


@contextmanager
def measuring(
    config: Config, base: Path, merged: Path, adapter: StoredAdapter, samples: list[Sample]
) -> Iterator[Callable[[], dict[str, float]]]:
    """Scores the trained model while the block writes `merged`. It yields a function to call then, for the figures.

    The passes are in float32, so that their rounding is not taken for the merge's.
    """
    config = changed(config, {"model.dtype": "float32"})
    config.trainer = TrainerConfig(micro_batch_tokens=_LONGEST)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / _JOB_FILE).write_bytes(pickle.dumps((config, base, merged, adapter, samples)))
        with _start_child(scratch) as child:
            try:
                yield partial(_figures, child, scratch)
            finally:
                child.kill()


if __name__ == "__main__":
    _score(Path(sys.argv[1]))
