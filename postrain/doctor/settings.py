"""Chooses what the doctor loads when the user names no model: a small one that needs no download."""

from collections.abc import Sequence

from postrain.doctor.machine import gpu_count
from postrain.errors import PostrainError

_COMMON = ("+experiment=smoke", "run.name=doctor", "cluster.timeout_s=900")
_GPU_COUNTS = (1, 2, 4, 8)  # that divide the model's heads and experts


def _on_gpus(available: int) -> list[str]:
    """Lays the model out as the recipes do, with both engines split over the same GPUs."""
    count = max(count for count in _GPU_COUNTS if count <= max(1, available))
    return [
        "cluster.device=cuda",
        "model.path=tiny-qwen",
        "model.dtype=bfloat16",
        "lora.rank=16",
        "lora.targets=[attention,experts]",
        *(f"{key}={count}" for key in ("trainer.workers", "trainer.tp", "trainer.ep", "rollout.tp")),
        f"rollout.expert_parallel={count > 1}",
        "rollout.max_sequences=8",
        "rollout.batch_tokens=64",
        "rollout.kv_cache_gb=0.25",
        "trainer.recompute=true",
        "algo.routing_replay=true",
    ]


def with_a_model(overrides: Sequence[str]) -> list[str]:
    """Puts the settings of a small model before the user's overrides, unless those name an experiment or a model."""
    given = {key.lstrip("+"): value for key, _, value in (override.partition("=") for override in overrides)}
    if given.keys() & {"experiment", "model.path"}:
        return list(overrides)
    device = given.get("cluster.device", "auto")
    gpus = 0 if device == "cpu" else gpu_count()
    if device == "auto" and not gpus and given.get("cluster.address", "null") != "null":
        raise PostrainError("This machine has no GPU, but the cluster may. Add cluster.device=cuda, or cpu.")
    if not gpus and device != "cuda":
        return [*_COMMON, *overrides]
    separate = given.get("cluster.colocate", "").lower() == "false"
    return [*_COMMON, *_on_gpus(gpus // 2 if separate else gpus), *overrides]
