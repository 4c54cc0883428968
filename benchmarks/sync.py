"""The sync of a 1 GB adapter on a narrow model with GLM-5.2's 75 x 256 experts, until vLLM has it verified."""

import tempfile
import time
from pathlib import Path

from benchmarks.harness import engines_for
from postrain.models.tiny import TINY_GLM, write_random_model

_NARROW_GLM = TINY_GLM | {
    "num_hidden_layers": 78,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "hidden_size": 96,
    "moe_intermediate_size": 48,
}
_RANK = 64
_REPEATS = 3


def main() -> None:
    with tempfile.TemporaryDirectory() as model:
        write_random_model(Path(model), _NARROW_GLM)
        settings = f"model.path={model}", "model.dtype=bfloat16", f"lora.rank={_RANK}", "memory.try_anyway=true"
        with engines_for("+experiment=smoke", *settings) as (job, engines):
            spec = job.model.spec
            seconds = []
            for version in range(_REPEATS):
                start = time.perf_counter()
                engines.weight_sync.push(version)
                seconds.append(time.perf_counter() - start)
    matrices = sum(factor.shape[0] for factor in spec.factors.values())
    print(
        f"Sync of {2 * spec.values(spec.layers) / 1e9:.2f} GB, {matrices} matrices in {len(spec.buckets())} buckets: "
        + ", ".join(f"{each:.2f} s" for each in seconds)
    )
