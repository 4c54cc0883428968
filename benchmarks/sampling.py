"""Sampling Granite with a non-zero adapter, beside transformers' `generate` without one. Prompts count as time."""

import time
from statistics import median

from benchmarks.baselines import SAMPLING_BATCH, SAMPLING_TOKENS
from benchmarks.harness import baseline, engines_for
from postrain.samples import Decoding, Request

_REPEATS = 3


def main() -> None:
    tokens = SAMPLING_BATCH * SAMPLING_TOKENS
    seconds = []
    with engines_for("+experiment=quickstart", "cluster.device=cpu", f"rollout.max_tokens={SAMPLING_TOKENS}") as (
        job,
        engines,
    ):
        engines.weight_sync.push(0, ("experts", 0.1))
        requests = [
            Request(prompt.ids, seed) for seed, prompt in enumerate(job.task.prompts.draw(0, SAMPLING_BATCH).prompts)
        ]
        for length in (2, *[SAMPLING_TOKENS] * _REPEATS):
            start = time.perf_counter()
            engines.samplers.replicas[0].generate_all(requests, Decoding(1.0, 1.0, length, stop_ids=()))
            seconds.append(time.perf_counter() - start)
    ours = tokens / median(seconds[1:])
    print(f"Sampling {SAMPLING_TOKENS} tokens for each of {SAMPLING_BATCH} prompts: {ours:.1f} tokens/s")
    for dtype in ("bfloat16", "float32"):
        theirs = tokens / median(baseline("generate", dtype, _REPEATS)[0]["seconds"])
        print(
            f"transformers in {dtype}: {theirs:.1f} tokens/s; postrain has {ours / theirs:.2f} times that", flush=True
        )
