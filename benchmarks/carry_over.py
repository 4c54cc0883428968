"""Trained tokens per second and held-out reward, with and without carry-over, on lengths with a long tail.

Most prompts are the quickstart's sums, which take a few tokens. The others are word problems, which take hundreds.
The limit is high, so that the longest answers are not cut off. Both runs train on the same prompts.
"""

import json
import tempfile
from pathlib import Path

import reasoning_gym

from benchmarks.harness import NO_CHECKS, watched
from postrain.store.run_folder import RunFolder

_ROWS = 1024
_HELD_OUT_ROWS = 128
_ONE_LONG_IN = 8
_SETTINGS = (
    "+experiment=word_problems",
    "run.steps=12",
    "rollout.prompts_per_step=8",
    "rollout.group_size=4",
    "rollout.max_tokens=768",
    "data.system_prompt=null",
    f"eval.size={_HELD_OUT_ROWS}",
    "eval.every=0",  # after the last step only
)


def _write_prompts(path: Path, rows: int, seed: int) -> None:
    sums = reasoning_gym.create_dataset("chain_sum", size=rows, seed=seed, max_terms=2, min_digits=2, max_digits=3)
    problems = reasoning_gym.create_dataset("gsm_symbolic", size=rows, seed=seed)
    with path.open("w") as file:
        for number in range(rows):
            is_long = number % _ONE_LONG_IN == 0
            row = (problems if is_long else sums)[number]
            system = "Work through the problem, and end with the answer." if is_long else "Reply with the answer only."
            prompt = [{"role": "system", "content": system}, {"role": "user", "content": row["question"]}]
            print(json.dumps({"prompt": prompt, "answer": row["answer"]}), file=file)


def _train(scratch: Path, carry_over: str) -> float:
    """Prints a run's figures, and returns its trained tokens per second."""
    settings = (
        f"rollout.carry_over={carry_over}",
        f"data.train={scratch}/prompts.jsonl",
        f"data.eval={scratch}/held_out.jsonl",
        f"run.dir={scratch}/{carry_over}",
    )
    watched("postrain.run", *_SETTINGS, *settings, *NO_CHECKS)
    folder = RunFolder(scratch / carry_over)
    lines = [line for line in folder.read_metrics() if line["step"]]  # step 0 is only an evaluation
    last = lines[-1]
    samples = [sample for step in folder.sample_files() for sample in folder.read_samples(step)]
    lengths = sorted(len(sample["completion_ids"]) for sample in samples)
    seconds = {phase: sum(line[f"time/{phase}"] for line in lines) for phase in ("step", "rollout", "train")}
    print(
        f"carry_over={carry_over}: {sum(lengths) / seconds['step']:.1f} trained tokens a second. "
        f"{seconds['rollout']:.0f} s to sample and {seconds['train']:.0f} s to train. "
        f"Lengths: median {lengths[len(lengths) // 2]}, longest {lengths[-1]}, {sum(lengths)} in all. "
        f"Staleness up to {max(line['staleness'] for line in lines)}. Held-out reward "
        f"{last['eval/reward']:.2f} ({last['eval/reward_low']:.2f} to {last['eval/reward_high']:.2f}).",
        flush=True,
    )
    return sum(lengths) / seconds["step"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        _write_prompts(Path(scratch, "prompts.jsonl"), _ROWS, seed=0)
        _write_prompts(Path(scratch, "held_out.jsonl"), _HELD_OUT_ROWS, seed=_ROWS)  # past the training rows' seeds
        without, carried = (_train(Path(scratch), carry_over) for carry_over in ("false", "true"))
    print(f"Carry-over is {carried / without:.2f} times as fast.")
