"""Every setting of a run. docs/configuration.md describes them."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass
from functools import reduce
from typing import Any

from postrain.support.limits import AtLeast, AtMost, NotBlank, OneOf, Positive, limited


@dataclass
class RunConfig:
    name: str = "run"
    dir: str = limited("runs/${run.name}/${now:%Y-%m-%d_%H-%M-%S}", NotBlank())
    steps: int = limited(100, AtLeast(0))
    seed: int = limited(0, AtLeast(0))
    rehearsal: bool = False


@dataclass
class ModelConfig:
    path: str = limited("???", NotBlank())
    dtype: str = limited("bfloat16", OneOf("bfloat16", "float32"))
    quantize: bool = False
    layers: int | None = limited(None, Positive())


@dataclass
class LoraConfig:
    rank: int = limited(16, AtLeast(1), AtMost(512))
    alpha: float = limited(32.0, Positive())
    targets: list[str] = field(default_factory=lambda: ["attention", "experts"])
    expert_layout: str = limited("per_expert", OneOf("per_expert", "shared_outer"))
    init_from: str | None = limited(None, NotBlank())
    refuse_unserved: bool = True


@dataclass
class TrainerConfig:
    workers: int = limited(1, AtLeast(1))
    ep: int = limited(1, AtLeast(1))
    tp: int = limited(1, AtLeast(1))
    pp: int = limited(1, AtLeast(1))
    micro_batch_tokens: int = limited(4096, AtLeast(1))
    recompute: bool = False
    logit_chunk_tokens: int = limited(256, AtLeast(1))
    fused_kernels: bool = True
    share_prompts: bool = True
    skip_zero_advantage: bool = True


@dataclass
class RolloutConfig:
    workers: int = limited(1, AtLeast(1))
    tp: int = limited(1, AtLeast(1))
    expert_parallel: bool = False
    prompts_per_step: int = limited(8, AtLeast(1))
    group_size: int = limited(8, AtLeast(2))  # an advantage compares a sample with the rest of its group
    max_prompt_tokens: int = limited(1024, AtLeast(1))
    max_tokens: int = limited(256, AtLeast(1))
    temperature: float = limited(1.0, AtLeast(0.01))  # vLLM raises anything lower to this
    top_p: float = limited(1.0, Positive(), AtMost(1))
    max_sequences: int = limited(256, AtLeast(1))
    batch_tokens: int = limited(2048, AtLeast(1))
    kv_cache_gb: float | None = limited(None, Positive())
    max_staleness: int = limited(0, AtLeast(0))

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
    too_long: str = limited("drop", OneOf("drop", "refuse"))
    generator: dict[str, Any] = field(default_factory=dict)
    generator_size: int = limited(10_000, AtLeast(1))


@dataclass
class RewardConfig:
    fn: Any = "exact_match"
    weights: list[float] | None = None
    answer_column: str | None = None
    pattern: str | None = None
    workers: int = limited(4, AtLeast(1))
    timeout_s: float = limited(60.0, AtLeast(0.01))
    max_failures: float = limited(0.1, AtLeast(0), AtMost(1))


@dataclass
class EnvConfig:
    cls: str | None = None
    max_turns: int = limited(8, AtLeast(1))
    timeout_s: float = limited(60.0, AtLeast(0.01))


@dataclass
class EvalConfig:
    every: int = limited(10, AtLeast(0))
    size: int = limited(64, AtLeast(0))
    temperature: float = limited(0.0, AtLeast(0))


@dataclass
class ScheduleConfig:
    warmup: int = limited(0, AtLeast(0))
    decay: str = limited("none", OneOf("none", "linear", "cosine"))
    end: int | None = limited(None, AtLeast(0))
    floor: float = limited(0.0, AtLeast(0), AtMost(1))


@dataclass
class OptimConfig:
    lr: float = limited(1e-5, AtLeast(0))
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    betas: list[float] = field(default_factory=lambda: [0.9, 0.98])
    eps: float = limited(1e-8, Positive())
    weight_decay: float = limited(0.0, AtLeast(0))
    weight_decay_schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    max_grad_norm: float = limited(1.0, Positive(allow_infinity=True))  # infinity means no clipping


@dataclass
class RegularizerConfig:
    coef: float = limited(0.0, AtLeast(0))
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)


@dataclass
class KlConfig(RegularizerConfig):
    estimator: str = limited("k3", OneOf("k1", "k2", "k3"))
    place: str = limited("loss", OneOf("loss", "reward"))


@dataclass
class ImportanceConfig:
    mode: str = limited("auto", OneOf("auto", "none", "truncate", "mask"))
    level: str = limited("token", OneOf("token", "sequence"))
    low: float = limited(0.0, AtLeast(0), AtMost(1))
    high: float = limited(2.0, AtLeast(1))


@dataclass
class AlgoConfig:
    loss: str = limited("grpo", OneOf("grpo", "dapo", "dr_grpo", "gspo", "cispo"))
    # The parts of the objective. Each one that is None comes from `loss`.
    ratio: str | None = limited(None, OneOf("token", "sequence"))
    surrogate: str | None = limited(None, OneOf("clip", "cap"))
    clip_low: float | None = limited(None, AtLeast(0), AtMost(1))
    clip_high: float | None = limited(None, AtLeast(0))
    normalize: str | None = limited(None, OneOf("tokens", "sequences", "constant"))
    scale_advantages: bool | None = None
    resample: int | None = limited(None, AtLeast(0))
    overlong_tokens: int | None = limited(None, AtLeast(0))

    overlong_penalty: float = limited(1.0, AtLeast(0))
    minibatches: int = limited(1, AtLeast(1))
    epochs: int = limited(1, AtLeast(1))
    kl: KlConfig = field(default_factory=KlConfig)
    entropy: RegularizerConfig = field(default_factory=RegularizerConfig)
    importance: ImportanceConfig = field(default_factory=ImportanceConfig)
    routing_replay: bool = False


@dataclass
class GuardConfig:
    action: str = limited("warn", OneOf("warn", "stop", "rollback"))
    window: int = limited(3, AtLeast(1))
    tries: int = limited(3, AtLeast(0))


@dataclass
class WandbConfig:
    project: str | None = None
    entity: str | None = None


@dataclass
class CheckpointConfig:
    every: int = limited(10, AtLeast(0))
    keep: int = limited(3, AtLeast(0))


@dataclass
class ClusterConfig:
    address: str | None = None
    device: str = limited("auto", OneOf("auto", "cpu", "cuda"))
    colocate: bool = True
    offload: bool = False
    sync: str = limited("auto", OneOf("auto", "object_store", "collective"))
    wait_s: float = limited(300.0, AtLeast(1))
    timeout_s: float = limited(7200.0, AtLeast(1))
    silence_s: float = limited(120.0, AtLeast(3))
    restarts: int = limited(3, AtLeast(0))


@dataclass
class MemoryConfig:
    gpu: str | None = None
    gpus_per_node: int = limited(8, AtLeast(1))
    host_gb: float | None = limited(None, Positive())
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
