"""How much of the adapter's effect on logprobs a merged model has, by the trainer's own forward pass on the CPU."""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

import postrain
from postrain.compat.megatron_import import hide_unused_libraries, importing_for_a_cpu
from postrain.config import Config, TrainerConfig, changed
from postrain.errors import PostrainError
from postrain.samples import Completion, Sample
from postrain.store.frozen_adapters import REFERENCE
from postrain.store.stored_adapter import StoredAdapter
from postrain.support.heap import keep_free_memory
from postrain.support.importing import hidden_modules, lasting_imports
from postrain.support.threads import leaving_a_core

_MOST_TOKENS = 4096
_LONGEST = 1024
_JOB_FILE = "job.pickle"
_LOG_FILE = "errors.log"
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


def _await_parent() -> None:
    if not sys.stdin.readline():
        sys.exit("The export has ended.")


def _score(scratch: Path) -> None:
    """Saves the logprobs of the base, of the base with the adapter, and of the merged model.

    While the parent merges, this process only loads the base, on one core. Threads that wait for each other would slow
    both down.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with lasting_imports(), importing_for_a_cpu(), hidden_modules(["scipy"]):
        hide_unused_libraries()
        from postrain.nvfp4.cpu import compile_kernels
        from postrain.trainer.loading import load_model
        from postrain.trainer.policy import Policy

        compile_kernels()
    _await_parent()
    config, base, merged, adapter, samples = pickle.loads((scratch / _JOB_FILE).read_bytes())

    def load(folder: Path) -> Policy:
        loaded = load_model(config, folder, torch.device("cpu"), 0, f"file://{scratch}/store")
        return Policy(loaded.model, loaded.lora, config)

    def score_without_adapter(policy: Policy) -> list[list[float]]:
        with policy.lora.acting_as(REFERENCE):
            return policy.score(samples)

    policy = load(base)
    keep_free_memory()  # for the activations, and then for the merged model
    policy.lora.fill(lambda factor, _experts: adapter.read(factor.name))
    _await_parent()
    torch.set_num_threads(threads)
    before = score_without_adapter(policy)
    trained = policy.score(samples)
    del policy
    gc.collect()
    written = score_without_adapter(load(merged))
    np.save(scratch / _RESULT_FILE, [np.concatenate(each) for each in (before, trained, written)])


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


def _figures(before: np.ndarray, trained: np.ndarray, written: np.ndarray) -> dict[str, float]:
    effect = trained - before
    figures = {
        "logprob_tokens": len(effect),
        "logprob_effect": float(abs(effect).mean()),
        "logprob_error": float(abs(written - trained).mean()),
    }
    return figures | (
        {"logprobs_survived": float((written - before) @ effect / (effect @ effect))} if effect.any() else {}
    )


class Scorer:
    """A process that measures one merge. Start it early, as its imports take seconds, and `close` it."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._scratch = Path(self._folder.name)
        self._child = _start_child(self._scratch)

    def measure(
        self,
        config: Config,
        base: Path,
        adapter: StoredAdapter,
        samples: list[Sample],
        merged: Path,
        write: Callable[[], None],
    ) -> dict[str, float]:
        """Calls `write`, which makes the model `merged`, and returns the figures.

        The passes are in float32, so that their rounding is not taken for the merge's.
        """
        config = changed(config, {"model.dtype": "float32", "rollout.temperature": 1.0, "rollout.top_p": 1.0})
        config.trainer = TrainerConfig(micro_batch_tokens=_LONGEST)
        (self._scratch / _JOB_FILE).write_bytes(pickle.dumps((config, base, merged, adapter, samples)))
        self._signal()
        with leaving_a_core():  # for the child
            write()
        self._signal()
        if status := self._child.wait():
            last_words = (self._scratch / _LOG_FILE).read_text(errors="replace").strip().rpartition("\n")[2]
            cause = last_words if status > 0 else f"ended by signal {-status}"
            raise PostrainError(f"Measuring the merged model failed ({cause}). --no-measure exports without that.")
        return _figures(*np.load(self._scratch / _RESULT_FILE))

    def _signal(self) -> None:
        assert self._child.stdin
        with suppress(BrokenPipeError):  # its status says why
            os.write(self._child.stdin.fileno(), b"\n")

    def close(self) -> None:
        with self._folder, self._child:
            self._child.kill()


if __name__ == "__main__":
    _score(Path(sys.argv[1]))
    os._exit(0)  # unloading the libraries would take a second
