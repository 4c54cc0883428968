"""An experiment's job in TRL and in transformers, on the unquantized model. Each prints its result as JSON.

python -m benchmarks.baselines trl|generate DTYPE REPEATS EXPERIMENT
"""

import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from postrain import rewards
from postrain.config import Config, changed
from postrain.hydra_config import load_config
from postrain.models import folders
from postrain.tasks.task import Task

SAMPLING_BATCH = 32
SAMPLING_TOKENS = 32


def trl(config: Config, task: Task, model: torch.nn.Module, steps: int) -> dict[str, list[float]]:
    from benchmarks.trl_job import grpo_trainer

    marks = []
    lengths = []

    def reward(completions: list[str], completion_ids: list[list[int]], answer: list[str], **_: object) -> list[float]:
        lengths.append(sum(map(len, completion_ids)) / len(completions))
        return getattr(rewards, config.reward.fn)(completions, answer=answer)

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_train_begin

    with tempfile.TemporaryDirectory() as scratch:
        job = changed(config, {"run.steps": steps})
        trainer = grpo_trainer(job, task, model, reward, Path(scratch), save_strategy="no")
        trainer.add_callback(Clock())
        trainer.train()
    return {"seconds": [end - start for start, end in pairwise(marks)], "lengths": lengths}


def generate(config: Config, task: Task, model: torch.nn.Module, repeats: int) -> dict[str, list[float]]:
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, padding_side="left")
    seconds = []
    batch = tokenizer.pad(
        {"input_ids": [p.ids for p in task.prompts.draw(0, SAMPLING_BATCH).prompts]}, return_tensors="pt"
    )
    for tokens in (2, *[SAMPLING_TOKENS] * repeats):
        start = time.perf_counter()
        model.generate(**batch, do_sample=True, top_k=0, min_new_tokens=tokens, max_new_tokens=tokens)
        seconds.append(time.perf_counter() - start)
    return {"seconds": seconds[1:]}


if __name__ == "__main__":
    name, dtype, repeats, experiment = sys.argv[1:]
    settings = load_config([f"+experiment={experiment}"])
    folder = folders.locate(settings.model.path)
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    measure = {"trl": trl, "generate": generate}[name]
    print("\n" + json.dumps(measure(settings, Task(settings, folder), loaded, int(repeats))))
