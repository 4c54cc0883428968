"""The time that planning a step's packs takes, at the lengths of `glm_nvfp4`."""

import random
import timeit
from functools import partial

from postrain.samples import Completion, Sample
from postrain.trainer.packing import plan_packs

_PACK_TOKENS = 16384


def main() -> None:
    generator = random.Random(0)
    ids = [0] * 8192

    def sample() -> Sample:
        completion = Completion(ids[: generator.randint(1, 8192)], [], "stop", 0)
        return Sample(ids[: generator.randint(100, 2048)], completion, 1.0)

    samples = [sample() for _ in range(10_000)]
    for count in (100, 1000, 10_000):
        plan = partial(plan_packs, samples[:count], _PACK_TOKENS, replicas=1, share=False)
        seconds = min(timeit.repeat(plan, number=1, repeat=5))
        filled = sum(len(each) - 1 for each in samples[:count]) / (len(plan()[0]) * _PACK_TOKENS)
        print(f"{count} samples: {1000 * seconds:.2f} ms, packs {filled:.1%} full", flush=True)
