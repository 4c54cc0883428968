"""A run folder of format 1, two steps into the job below. Its files must never be made again."""

from pathlib import Path

from postrain.hydra_config import load_config

FORMAT_1 = Path(__file__).parents[1] / "format_1"
STORED_RUN = FORMAT_1 / "run"
STORED_JOB = (
    "lora.rank=1",
    "lora.alpha=2",
    "lora.targets=[o_proj,experts]",
    f"data.train={FORMAT_1}/prompts.jsonl",
    "eval.size=0",
    "rollout.prompts_per_step=2",
)


def stored_config(folder, *overrides):
    return load_config(["+experiment=smoke", *STORED_JOB, f"run.dir={folder}", *overrides])
