"""Trains or resumes one seed in TRL: python -m benchmarks.learning.trl_arm FOLDER SEED [key=value ...]"""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, set_seed

from benchmarks.learning.arms import configure
from benchmarks.trl_job import grpo_trainer
from postrain.models import folders
from postrain.rewards import exact_match
from postrain.tasks.task import Task

if __name__ == "__main__":
    config = configure(Path(sys.argv[1]), "trl", int(sys.argv[2]), sys.argv[3:])
    folder = Path(config.run.dir)
    base = folders.locate(config.model.path)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=config.model.dtype)
    # For a strided input, PyTorch copies a frozen head once for each sample. On a CPU that takes most of a step.
    model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    set_seed(config.run.seed)  # for the adapter's first values
    trainer = grpo_trainer(
        config,
        Task(config, base),
        model,
        exact_match,
        folder,
        gradient_checkpointing=False,  # which changes only time and memory
        logging_steps=1,
        save_steps=config.checkpoint.every,
    )
    whole = [state.parent for state in folder.glob("checkpoint-*/trainer_state.json")]  # which is written last
    newest = max(whole, key=lambda path: int(path.name.removeprefix("checkpoint-")), default=None)
    trainer.train(resume_from_checkpoint=newest and str(newest))
