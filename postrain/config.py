"""Every setting of a run, with its default and its limits.

docs/configuration.md describes each key. Rules that involve several keys are in `postrain.hydra_config.validation`. A
default of "???" is OmegaConf's mark for a key that must be set.
"""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass
from functools import reduce
from typing import Any

from postrain.support.limits import AtLeast, AtMost, NotBlank, OneOf, OneOfOrOwn, Positive, limited

SFT = "sft"


@dataclass
class RunConfig:
    """`run.*`: where a run is stored and how long it trains.

    Running again with the same `dir` resumes, and `steps` counts over all resumes. A `rehearsal` makes two steps on the
    model's first few layers.
    """

    name: str = "run"
    dir: str = limited("runs/${run.name}/${now:%Y-%m-%d_%H-%M-%S}", NotBlank())
    steps: int = limited(100, AtLeast(0))
    seed: int = limited(0, AtLeast(0))
    rehearsal: bool = False


@dataclass
class ModelConfig:
    """`model.*`: the frozen base model.

    `path` is a folder, a hub name, `tiny-glm` or `tiny-qwen`. `dtype` is the type that both engines compute in.
    `quantize` uses a cached copy with NVFP4 experts, and `layers` keeps only the first so many.
    """

    path: str = limited("???", NotBlank())
    dtype: str = limited("bfloat16", OneOf("bfloat16", "float32"))
    quantize: bool = False
    layers: int | None = limited(None, Positive())


@dataclass
class LoraConfig:
    """`lora.*`: the adapter, which is all that is trained.

    Each of `targets` gets `alpha / rank * B @ A` added to its weight. With `expert_layout=shared_outer`, a layer's
    experts share the factor that faces the residual stream. `init_from` is a PEFT folder or a checkpoint to start from.
    """

    rank: int = limited(16, AtLeast(1), AtMost(512))
    alpha: float = limited(32.0, Positive())
    targets: list[str] = field(default_factory=lambda: ["attention", "experts"])
    expert_layout: str = limited("per_expert", OneOf("per_expert", "shared_outer"))
    init_from: str | None = limited(None, NotBlank())
    refuse_unserved: bool = True


@dataclass
class TrainerConfig:
    """`trainer.*`: how the Megatron-Core ranks divide the model, and how they trade memory for time.

    `workers` is the number of ranks. It is a multiple of both `tp * pp` and `ep * pp`, which are the sizes of tensor,
    expert and pipeline parallelism. The rest is data parallelism.
    """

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
    """`rollout.*`: what each step samples, and the vLLM replicas that do it.

    A step samples `group_size` completions for each of `prompts_per_step` prompts, on `workers` replicas of `tp * dp`
    processes each. With `dp` above 1, attention is data parallel, and the experts are spread over all of a replica's
    processes. With `max_staleness` above 0, sampling runs ahead of training by at most so many adapter versions.
    With `carry_over`, `carry_over_groups` more groups are under way than a step trains on. The step takes those that
    end first, and the others go on under the next adapter, for at most `carry_over_steps` further steps.
    """

    workers: int = limited(1, AtLeast(1))
    tp: int = limited(1, AtLeast(1))
    dp: int = limited(1, AtLeast(1))
    preset_dp: int | None = limited(None, AtLeast(2))  # a `dp` of this value is an experiment's choice, and gives way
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
    carry_over: bool = False
    carry_over_groups: int | None = limited(None, AtLeast(1))  # None for `prompts_per_step`
    carry_over_steps: int = limited(3, AtLeast(1))

    @property
    def extra_groups(self) -> int:
        """How many more groups are under way than a step trains on."""
        return (self.carry_over_groups or self.prompts_per_step) if self.carry_over else 0

    @property
    def staleness_bound(self) -> int:
        """The most adapter versions by which a trained token can be behind the trainer."""
        return self.max_staleness + (self.carry_over_steps if self.carry_over else 0)

    @property
    def ranks(self) -> int:
        """The processes of one replica."""
        return self.tp * self.dp

    @property
    def ep(self) -> int:
        """How many ranks a replica's experts are spread over, as whole experts. At 1, each has a slice of every one."""
        return self.ranks if self.expert_parallel or self.dp > 1 else 1

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its completion have together."""
        return self.max_prompt_tokens + self.max_tokens


@dataclass
class DataConfig:
    """`data.*`: where the prompts come from, and how a row becomes one.

    `train` and `eval` name a file, a hub dataset or `reasoning_gym:TASK`. `weights` says how often each of `train` is
    drawn from. `subset` and the splits are for hub datasets, and `generator` holds a reasoning-gym task's settings.
    `completion_column` is for SFT.
    """

    train: Any = "???"  # one name or a list, as are `eval` and `reward.fn`
    weights: list[float] | None = None
    eval: Any = None
    prompt_column: str | None = None
    completion_column: str | None = limited(None, NotBlank())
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
    """`reward.*`: the functions that score a completion, and the processes that run them.

    `fn` is a built-in's name or `file.py:function`. The values of several are added up, with `weights`. The run stops
    when more than the share `max_failures` of the samples gets no reward in three batches in a row. An async function
    has up to `concurrency` calls under way.
    """

    fn: Any = "exact_match"
    weights: list[float] | None = None
    answer_column: str | None = None
    pattern: str | None = None
    workers: int = limited(4, AtLeast(1))
    concurrency: int = limited(64, AtLeast(1))
    timeout_s: float = limited(60.0, AtLeast(0.01))
    max_failures: float = limited(0.1, AtLeast(0), AtMost(1))


@dataclass
class JudgeConfig:
    """`judge.*`: the model that `reward.fn=judge` asks, on an OpenAI-compatible server at `url`.

    It scores each sample from 0 to `max_score` by the `rubric`, which is a text or a file. Its key is the value of the
    environment variable `key_variable`. `request` has more fields for each request, and `patience_s` is how long the
    server may be away.
    """

    url: str | None = limited(None, NotBlank())
    model: str | None = limited(None, NotBlank())
    rubric: str | None = limited(None, NotBlank())
    max_score: float = limited(10.0, Positive())
    key_variable: str = "JUDGE_API_KEY"
    request: dict[str, Any] = field(default_factory=dict)
    patience_s: float = limited(600.0, AtLeast(0))


@dataclass
class TeacherConfig:
    """`teacher.*`: on-policy distillation from another `adapter` on the same base, or from a vLLM server at `url`.

    A token's advantage is `coef` times the teacher's logprob less the policy's, plus `reward_coef` times the advantage
    from the reward. `model`, `key_variable` and `patience_s` are as for the judge.
    """

    adapter: str | None = limited(None, NotBlank())
    url: str | None = limited(None, NotBlank())
    model: str | None = limited(None, NotBlank())
    key_variable: str = "TEACHER_API_KEY"
    patience_s: float = limited(600.0, AtLeast(0))
    coef: float = limited(1.0, Positive())
    reward_coef: float = limited(1.0, AtLeast(0))

    @property
    def is_set(self) -> bool:
        return bool(self.adapter or self.url)


@dataclass
class EnvConfig:
    """`env.*`: what replies to the model, which makes an episode last several turns.

    That is an environment `cls`, the functions in `tools`, or an `agent` that calls an endpoint at `host` and `port`.
    Each is named as `file.py:name`. Without any, an episode is one completion. `concurrency` limits the episodes that
    are under way. The parsers have vLLM's names, and are by default those of the model's family.
    """

    cls: str | None = None
    tools: Any = None  # one name or a list
    agent: str | None = limited(None, NotBlank())
    max_turns: int = limited(8, AtLeast(1))
    timeout_s: float = limited(60.0, AtLeast(0.01))
    concurrency: int | None = limited(None, AtLeast(1))
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    host: str = limited("127.0.0.1", NotBlank())
    port: int = limited(0, AtLeast(0), AtMost(65535))  # 0 takes a free one

    @property
    def reads_rows(self) -> bool:
        """Whether the user's code gets each row, and decides what the model sees of it."""
        return bool(self.cls or self.agent)


@dataclass
class EvalConfig:
    """`eval.*`: evaluation on `size` held-out prompts, before training, `every` so many steps, and at the end.

    SFT evaluates its loss. With `generate` it also samples and scores, as RL always does.
    """

    every: int = limited(10, AtLeast(0))
    size: int = limited(64, AtLeast(0))
    temperature: float = limited(0.0, AtLeast(0))
    generate: bool = False


@dataclass
class ScheduleConfig:
    """A factor that scales a setting over the steps. By default it is always 1.

    It rises linearly to 1 over `warmup` steps. Then it follows `decay` down to `floor`, which it has reached after step
    `end`, or `run.steps` if that is None.
    """

    warmup: int = limited(0, AtLeast(0))
    decay: str = limited("none", OneOf("none", "linear", "cosine"))
    end: int | None = limited(None, AtLeast(0))
    floor: float = limited(0.0, AtLeast(0), AtMost(1))


@dataclass
class OptimConfig:
    """`optim.*`: AdamW on the adapter's float32 master weights. `schedule` scales `lr`."""

    lr: float = limited(1e-5, AtLeast(0))
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    betas: list[float] = field(default_factory=lambda: [0.9, 0.98])
    eps: float = limited(1e-8, Positive())
    weight_decay: float = limited(0.0, AtLeast(0))
    weight_decay_schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    max_grad_norm: float = limited(1.0, Positive(allow_infinity=True))  # infinity means no clipping


@dataclass
class RegularizerConfig:
    """A term of the loss with a scheduled coefficient. At 0 the term is off, and costs nothing."""

    coef: float = limited(0.0, AtLeast(0))
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)


@dataclass
class KlConfig(RegularizerConfig):
    """`algo.kl.*`: a KL penalty that pulls the policy toward a `reference`: the base, or the policy at the run's start.

    Its `place` is the loss or the reward. In the reward the penalty is always `k1`, and `estimator` decides only the
    logged `kl`.
    """

    estimator: str = limited("k3", OneOf("k1", "k2", "k3"))
    place: str = limited("loss", OneOf("loss", "reward"))
    reference: str = limited("base", OneOf("base", "start"))

    @property
    def pulls_to_start(self) -> bool:
        return self.coef > 0 and self.reference == "start"


@dataclass
class ImportanceConfig:
    """`algo.importance.*`: weights each token's loss by the trainer's probability over the sampler's.

    A weight outside `low` and `high` is clamped by `truncate`, and set to 0 by `mask`. `auto` truncates with
    `rollout.carry_over` or a `rollout.max_staleness` above 0, and is otherwise `none`.
    """

    mode: str = limited("auto", OneOf("auto", "none", "truncate", "mask"))
    level: str = limited("token", OneOf("token", "sequence"))
    low: float = limited(0.0, AtLeast(0), AtMost(1))
    high: float = limited(2.0, AtLeast(1))


@dataclass
class AlgoConfig:
    """`algo.*`: the objective and its regularizers.

    `loss` names a preset of the parts that `postrain.algo.recipe.Objective` explains, or `sft`. It and `advantage` can
    also name the user's `file.py:function`. A step makes `minibatches * epochs` updates. With `routing_replay`, the
    trainer uses the experts that the sampler chose.
    """

    loss: str = limited("grpo", OneOfOrOwn("grpo", "dapo", "dr_grpo", "gspo", "cispo", SFT))
    advantage: str = limited("group", OneOfOrOwn("group"))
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
    """`guard.*`: what happens when the metrics show a collapse.

    A sign is averaged over `window` steps. `tries` limits the rollbacks, and the non-finite updates in a row.
    """

    action: str = limited("warn", OneOf("warn", "stop", "rollback"))
    window: int = limited(3, AtLeast(1))
    tries: int = limited(3, AtLeast(0))


@dataclass
class WandbConfig:
    """`wandb.*`: logging to Weights & Biases, which a `project` switches on."""

    project: str | None = None
    entity: str | None = None


@dataclass
class CheckpointConfig:
    """`checkpoint.*`: saves `every` so many steps (0: only at the end), and keeps the newest `keep` (0: all).

    With `best`, it also saves and keeps the step at which that metric is highest, or with `best_is=min` lowest.
    """

    every: int = limited(10, AtLeast(0))
    keep: int = limited(3, AtLeast(0))
    best: str | None = limited(None, NotBlank())
    best_is: str = limited("max", OneOf("max", "min"))


@dataclass
class ClusterConfig:
    """`cluster.*`: the Ray cluster, how the engines share its devices, and how long to wait for them.

    Without an `address`, the run starts a Ray of its own. With `colocate`, trainer and sampler take turns on the same
    GPUs. With `share_base` they also hold one copy of the packed experts between them, and None means wherever the
    layout allows it. `sync` is the way in which the adapter travels between them.
    """

    address: str | None = None
    device: str = limited("auto", OneOf("auto", "cpu", "cuda"))
    colocate: bool = True
    share_base: bool | None = None
    offload: bool = False
    sync: str = limited("auto", OneOf("auto", "object_store", "collective"))
    wait_s: float = limited(300.0, AtLeast(1))
    timeout_s: float = limited(7200.0, AtLeast(1))
    silence_s: float = limited(120.0, AtLeast(3))
    restarts: int = limited(3, AtLeast(0))


@dataclass
class MemoryConfig:
    """`memory.*`: the hardware that the `plan` command plans for, and whether a run loads against its plan.

    `gpu` names the device, and `gpu_gb` gives it another size. `gpus` is how many of them `plan` may propose to use.
    """

    gpu: str | None = None
    gpu_gb: float | None = limited(None, Positive())
    gpus: int | None = limited(None, AtLeast(1))
    gpus_per_node: int = limited(8, AtLeast(1))
    host_gb: float | None = limited(None, Positive())
    try_anyway: bool = False


@dataclass
class ChecksConfig:
    """`checks.*`: switches for the checks at the start of a run, which docs/cluster.md describes."""

    serving: bool = True
    longest_step: bool = True
    audit: bool = True
    weights: bool = True


@dataclass
class Config:
    """All settings of a run, in sections. The command line's `optim.lr=1e-4` is `config.optim.lr`.

    Get one from `load_config`, and make variants of it with `changed`:

        config = load_config(["+experiment=smoke", "run.steps=5"])
        train(changed(config, {"optim.lr": 1e-4}))
    """

    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    data: DataConfig = field(default_factory=DataConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    judge: JudgeConfig = field(default_factory=JudgeConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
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
        sides = self.trainer.workers, self.rollout.workers * self.rollout.ranks
        return max(sides) if self.cluster.colocate else sum(sides)

    @property
    def is_sft(self) -> bool:
        return self.algo.loss == SFT

    @property
    def generates(self) -> bool:
        """Whether the run samples at all, and so needs a sampler."""
        return not self.is_sft or (self.eval.generate and self.eval.size > 0)

    @property
    def has_reward(self) -> bool:
        """Whether anything scores what the run samples. Distillation can do without."""
        return self.generates and bool(listed(self.reward.fn) or self.env.reads_rows)

    @property
    def episodes_per_step(self) -> int:
        return self.rollout.prompts_per_step * (1 if self.is_sft else self.rollout.group_size)


def listed(names: Any) -> list[str]:
    """Returns a setting that may be None, one name or a list of names as a list."""
    return [] if names is None else [str(name) for name in (names if isinstance(names, list) else [names])]


def value_of(config: Config, key: str) -> Any:
    """Returns the setting, or the whole section, at a dotted key such as `algo.kl.coef`."""
    return reduce(getattr, key.split("."), config)


def is_changed(config: Config, key: str) -> bool:
    """Says whether the setting at a dotted key differs from its default."""
    return value_of(config, key) != value_of(Config(), key)


def changed(config: Config, values: Mapping[str, Any]) -> Config:
    """Returns a copy of `config` with new values at dotted keys.

    The values are checked when the copy is trained or evaluated, and not here.

    >>> changed(Config(), {"optim.lr": 1e-4, "algo.kl.coef": 0.02}).algo.kl.coef
    0.02
    """
    result = copy.deepcopy(config)
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        setattr(value_of(result, section), name, value)
    return result


def _alone(config: Config, values: Mapping[str, Any]) -> Config:
    unshared = {"cluster.colocate": False, "cluster.share_base": False, "cluster.offload": False}
    untrained = {"algo.routing_replay": False, "rollout.max_staleness": 0, "rollout.carry_over": False}
    return changed(config, {**values, **unshared, **untrained})


def without_trainer(config: Config) -> Config:
    """Returns the settings for engines that only sample, with their devices to themselves. No user can type them."""
    return _alone(config, {"trainer.workers": 0, "checks.longest_step": False})


def without_sampler(config: Config) -> Config:
    """Returns the same for engines that only train."""
    return _alone(config, {"rollout.workers": 0, "rollout.preset_dp": None, "checks.serving": False})


def flattened(section: Any, prefix: str = "") -> dict[str, Any]:
    """Returns every setting of a config or a section by its dotted key."""
    values: dict[str, Any] = {}
    for name, value in vars(section).items():
        values |= flattened(value, f"{prefix}{name}.") if is_dataclass(value) else {prefix + name: value}
    return values


def as_overrides(values: Mapping[str, Any]) -> str:
    """Returns dotted keys and their values as they are typed on the command line."""
    return " ".join(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items())
