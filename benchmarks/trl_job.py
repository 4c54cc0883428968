"""A postrain config's job in TRL's GRPOTrainer: the same prompts in the same order, and the same settings."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from postrain.config import Config
from postrain.tasks.task import Task

_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def grpo_trainer(
    config: Config, task: Task, model: Any, reward: Callable[..., list[float]], folder: Path, **settings: Any
) -> GRPOTrainer:
    """Returns a trainer with LoRA on attention. `settings` are further fields of `GRPOConfig`."""
    rollout = config.rollout
    prompts = task.prompts.draw(0, config.run.steps * rollout.prompts_per_step).prompts
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    texts = [tokenizer.decode(prompt.ids) for prompt in prompts]
    assert [tokenizer.encode(text) for text in texts] == [prompt.ids for prompt in prompts]
    arguments = GRPOConfig(
        str(folder),
        use_cpu=True,
        bf16=model.dtype == torch.bfloat16,
        seed=config.run.seed,
        max_steps=config.run.steps,
        per_device_train_batch_size=rollout.prompts_per_step * rollout.group_size,
        num_generations=rollout.group_size,
        max_completion_length=rollout.max_tokens,
        temperature=rollout.temperature,
        learning_rate=config.optim.lr,
        lr_scheduler_type="constant",
        adam_beta1=config.optim.betas[0],
        adam_beta2=config.optim.betas[1],
        adam_epsilon=config.optim.eps,
        weight_decay=config.optim.weight_decay,
        max_grad_norm=config.optim.max_grad_norm,
        beta=config.algo.kl.coef,
        loss_type="dapo",  # TRL's name for an average over the update's tokens
        shuffle_dataset=False,
        report_to=[],
        **settings,
    )
    return GRPOTrainer(
        model,
        reward,
        arguments,
        Dataset.from_dict({"prompt": texts, "answer": [str(prompt.answer) for prompt in prompts]}),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules=_ATTENTION),
    )
