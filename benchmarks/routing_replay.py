"""Scores the same samples in the trainer with and without the sampler's routes.

python -m benchmarks.routing_replay +experiment=quickstart [key=value ...]
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import engines_for
from postrain.orchestrator.collector import Collector
from postrain.samples import Sample

if __name__ == "__main__":
    with engines_for(*sys.argv[1:], "algo.routing_replay=true", "rollout.temperature=1") as (job, engines):
        config = job.config
        rollout = job.config.rollout
        if config.lora.init_from:
            engines.trainers.warm_start(Path(config.lora.init_from).absolute())
        engines.weight_sync.push(0)
        groups = Collector(config, job.task, engines.samplers.replicas).collect(1, 0, resample=0).groups
        samples = [Sample(episode.prompt.ids, episode.completion, 1.0) for group in groups for episode in group]
        sampled = np.concatenate([sample.completion.logprobs for sample in samples])
        stripped = [replace(sample, completion=replace(sample.completion, routes=None)) for sample in samples]
        with engines.training():
            for label, batch in (("own routes", stripped), ("replayed", samples)):
                gaps = abs(np.concatenate(engines.trainers.score(batch)) - sampled)
                print(f"{label}: mean {gaps.mean():.4f}, largest {gaps.max():.2f}")
            differing = engines.trainers.compute_gradients(samples[: 4 * rollout.group_size])["mismatch/routes"]
        print(f"{len(sampled)} tokens. The trainer would have chosen other experts in {differing:.1%} of cases.")
