"""Every setting of a run. docs/configuration.md describes them."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass
from functools import reduce
from typing import Any


@dataclass
class RunConfig:
    name: str = "run"
    dir: str = "runs/${run.name}/${now:%Y-%m-%d_%H-%M-%S}"
    steps: int = 100
    seed: int = 0
    rehearsal: bool = False


@dataclass
class ModelConfig:
    path: str = "???"
    dtype: str = "bfloat16"
    quantize: bool = False
    layers: int | None = None


@dataclass
class LoraConfig:
    rank: int = 16
    alpha: float = 32.0
    targets: list[str] = field(default_factory=lambda: ["attention", "experts"])
    expert_layout: str = "per_expert"
    init_from: str | None = None
    refuse_unserved: bool = True


@dataclass
class TrainerConfig:
    workers: int = 1
    ep: int = 1
    tp: int = 1
    pp: int = 1
    micro_batch_tokens: int = 4096
    recompute: bool = False
    logit_chunk_tokens: int = 256
    fused_kernels: bool = True
    share_prompts: bool = True
    skip_zero_advantage: bool = True


@dataclass
class RolloutConfig:
    workers: int = 1
    tp: int = 1
    expert_parallel: bool = False
    prompts_per_step: int = 8
    group_size: int = 8
    max_prompt_tokens: int = 1024
    max_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    max_sequences: int = 256
    batch_tokens: int = 2048
    kv_cache_gb: float | None = None
    max_staleness: int = 0

    @property
    def max_length(self) -> int:
        return self.max_prompt_tokens + self.max_tokens


@dataclass
class DataConfig:
    train: Any = "???"  # one name or a list, as are `eval` and `reward.fn`
    weights: list[float] | None = None
    eval: Any = None
    prompt_column: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    subset: str | None = None
    train_split: str = "train"
    eval_split: str = "test"
    system_prompt: str | None = None
    chat: bool = False
    too_long: str = "drop"
    generator: dict[str, Any] = field(default_factory=dict)
    generator_size: int = 10_000


@dataclass
class RewardConfig:
    fn: Any = "exact_match"
    weights: list[float] | None = None
    answer_column: str | None = None
    pattern: str | None = None
    workers: int = 4
    timeout_s: float = 60.0
    max_failures: float = 0.1


@dataclass
class EnvConfig:
    cls: str | None = None
    max_turns: int = 8
    timeout_s: float = 60.0


@dataclass
class EvalConfig:
    every: int = 10
    size: int = 64
    temperature: float = 0.0


@dataclass
class ScheduleConfig:
    warmup: int = 0
    decay: str = "none"
    end: int | None = None
    floor: float = 0.0


@dataclass
class OptimConfig:
    lr: float = 1e-5
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    betas: list[float] = field(default_factory=lambda: [0.9, 0.98])
    eps: float = 1e-8
    weight_decay: float = 0.0
    weight_decay_schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    max_grad_norm: float = 1.0


@dataclass
class RegularizerConfig:
    coef: float = 0.0
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)


@dataclass
class KlConfig(RegularizerConfig):
    estimator: str = "k3"
    place: str = "loss"


@dataclass
class ImportanceConfig:
    mode: str = "auto"
    level: str = "token"
    low: float = 0.0
    high: float = 2.0


@dataclass
class AlgoConfig:
    loss: str = "grpo"
    # The parts of the objective. Each one that is None comes from `loss`.
    ratio: str | None = None
    surrogate: str | None = None
    clip_low: float | None = None
    clip_high: float | None = None
    normalize: str | None = None
    scale_advantages: bool | None = None
    resample: int | None = None
    overlong_tokens: int | None = None

    overlong_penalty: float = 1.0
    minibatches: int = 1
    epochs: int = 1
    kl: KlConfig = field(default_factory=KlConfig)
    entropy: RegularizerConfig = field(default_factory=RegularizerConfig)
    importance: ImportanceConfig = field(default_factory=ImportanceConfig)
    routing_replay: bool = False


@dataclass
class GuardConfig:
    action: str = "warn"
    window: int = 3
    tries: int = 3


@dataclass
class WandbConfig:
    project: str | None = None
    entity: str | None = None


@dataclass
class CheckpointConfig:
    every: int = 10
    keep: int = 3


@dataclass
class ClusterConfig:
    address: str | None = None
    device: str = "auto"
    colocate: bool = True
    offload: bool = False
    sync: str = "auto"
    wait_s: float = 300.0
    timeout_s: float = 7200.0
    silence_s: float = 120.0
    restarts: int = 3


@dataclass
class MemoryConfig:
    gpu: str | None = None
    gpus_per_node: int = 8
    host_gb: float | None = None
    try_anyway: bool = False


@dataclass
class ChecksConfig:
    serving: bool = True
    longest_step: bool = True
    audit: bool = True
    weights: bool = True


@dataclass
class Config:
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    data: DataConfig = field(default_factory=DataConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    algo: AlgoConfig = field(default_factory=AlgoConfig)
    guard: GuardConfig = field(default_factory=GuardConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    checks: ChecksConfig = field(default_factory=ChecksConfig)

    @property
    def devices(self) -> int:
        """How many GPUs, or slots on a CPU cluster, the run takes."""
        sides = self.trainer.workers, self.rollout.workers * self.rollout.tp
        return max(sides) if self.cluster.colocate else sum(sides)


def listed(names: Any) -> list[str]:
    return [] if names is None else [str(name) for name in (names if isinstance(names, list) else [names])]


def value_of(config: Config, key: str) -> Any:
    return reduce(getattr, key.split("."), config)


def changed(config: Config, values: Mapping[str, Any]) -> Config:
    """A copy with new values at dotted keys."""
    result = copy.deepcopy(config)
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        setattr(value_of(result, section), name, value)
    return result


def flattened(section: Any, prefix: str = "") -> dict[str, Any]:
    """Every dotted key with its value."""
    values: dict[str, Any] = {}
    for name, value in vars(section).items():
        values |= flattened(value, f"{prefix}{name}.") if is_dataclass(value) else {prefix + name: value}
    return values


def as_overrides(values: Mapping[str, Any]) -> str:
    """As they are typed on the command line."""
    return " ".join(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items())
