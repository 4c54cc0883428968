"""The quickstart's job in TRL and in transformers, on the unquantized model. Each prints its result as JSON.

python -m benchmarks.baselines trl|generate DTYPE REPEATS
"""

import json
import sys
import tempfile
import time
from itertools import pairwise

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from postrain.config import Config
from postrain.hydra_config import load_config
from postrain.models import folders
from postrain.tasks.task import Task

SAMPLING_BATCH = 32
SAMPLING_TOKENS = 32


def trl(config: Config, task: Task, model: torch.nn.Module, steps: int) -> dict[str, list[float]]:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    rollout = config.rollout
    marks = []
    lengths = []
    prompts = task.prompts.draw(0, steps * rollout.prompts_per_step).prompts
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    texts = [tokenizer.decode(prompt.ids) for prompt in prompts]
    assert [tokenizer.encode(text) for text in texts] == [prompt.ids for prompt in prompts]

    def reward(completions: list[str], completion_ids: list[list[int]], answer: list[str], **_: object) -> list[float]:
        lengths.append(sum(map(len, completion_ids)) / len(completions))
        return [float(text.strip() == wanted) for text, wanted in zip(completions, answer, strict=True)]

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_train_begin

    with tempfile.TemporaryDirectory() as scratch:
        arguments = GRPOConfig(
            scratch,
            use_cpu=True,
            bf16=model.dtype == torch.bfloat16,
            max_steps=steps,
            per_device_train_batch_size=rollout.prompts_per_step * rollout.group_size,
            num_generations=rollout.group_size,
            max_completion_length=rollout.max_tokens,
            learning_rate=config.optim.lr,
            lr_scheduler_type="constant",
            shuffle_dataset=False,
            save_strategy="no",
            report_to=[],
        )
        targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
        GRPOTrainer(
            model,
            reward,
            arguments,
            Dataset.from_dict({"prompt": texts, "answer": [str(prompt.answer) for prompt in prompts]}),
            processing_class=tokenizer,
            peft_config=LoraConfig(r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules=targets),
            callbacks=[Clock()],
        ).train()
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
    name, dtype, repeats = sys.argv[1:]
    quickstart = load_config(["+experiment=quickstart"])
    folder = folders.locate(quickstart.model.path)
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    measure = {"trl": trl, "generate": generate}[name]
    print("\n" + json.dumps(measure(quickstart, Task(quickstart, folder), loaded, int(repeats))))
