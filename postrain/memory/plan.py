"""Adds up what the processes on one device and on one node hold in each phase of a run."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from postrain.config import Config
from postrain.memory import activations
from postrain.memory import footprint as kind
from postrain.memory.footprint import ModelFootprint
from postrain.memory.hardware import GB, Hardware
from postrain.models.architecture import Architecture
from postrain.models.layout import pipeline_stages
from postrain.nvfp4.formats import FormatLookup

PHASES = ("load", "rollout", "train", "sync", "save")
Phases = dict[str, Counter[str]]
_NO_ENGINE: Phases = {phase: Counter() for phase in PHASES}  # the trainer of an evaluation, or the sampler of SFT

# Allowances, not measurements: a CUDA context with library workspaces, NCCL's buffers, and vLLM's CUDA graphs.
_CUDA_CONTEXT = 2 * GB
_NCCL = 3 * GB
_CUDA_GRAPHS = 3 * GB
_HOST_RUNTIME = {False: 6 * GB // 10, True: 4 * GB}  # Python and its libraries, without and with a GPU
_DRIVER_AND_RAY = GB
_HEADROOM = 0.03  # of a GPU, left free by the KV cache
_CPU_CACHE = GB
_OBJECT_STORE_SHARE = 0.3  # of a node's memory, by Ray's default
_SAMPLE_BYTES_PER_TOKEN = 40  # a token's id, logprob and text in a step's file of samples


def _peak(phases: Phases) -> int:
    return max(sizes.total() for sizes in phases.values())


class CacheLimits(NamedTuple):
    """On a GPU, the KV cache takes all that is free but `spare_bytes`.

    It never shrinks below `least_bytes`, and outgrows its planned size only up to `most_bytes`.
    """

    least_bytes: int
    spare_bytes: int
    most_bytes: int = 0

    def size(self, planned_bytes: int, free_bytes: int) -> int:
        """Returns the bytes of the cache on a GPU that has `free_bytes` once the sampler's weights are loaded."""
        return min(max(planned_bytes, self.most_bytes), max(free_bytes - self.spare_bytes, self.least_bytes))


@dataclass(frozen=True)
class Plan:
    """The memory that a run needs in each of its `PHASES`, as `python -m postrain plan` prints it.

    `rollout` and each of the trainer's pipeline `stages` give one process's bytes by phase and kind of state, as in
    `plan.rollout["rollout"]["KV cache"]`. `trainer` is the fullest stage, and `host` one node's bytes by phase.
    Experts that both engines share are counted once, as the sampler's.
    """

    hardware: Hardware
    colocated: bool
    stages: list[Phases]
    rollout: Phases
    host: dict[str, int]
    devices: int
    shared_bytes: list[int]  # for each stage: the packed experts that its ranks map from the sampler's
    kv_cache_bytes: int  # on one rank, as are the next two
    least_cache_bytes: int
    most_cache_bytes: int
    kv_cache_sequences: int  # of the longest length, over all ranks of one replica
    route_bytes: int  # in Ray's object store
    checkpoint_bytes: int
    sample_bytes: int  # of all steps' files
    disk_bytes: int  # of all that the run stores

    @property
    def trainer(self) -> Phases:
        return max(self.stages, key=_peak)

    @property
    def has_sampler(self) -> bool:
        return self.rollout is not _NO_ENGINE

    def device(self, phase: str) -> int:
        """Returns the bytes on the fullest device in a phase."""
        sides = self.trainer[phase].total(), self.rollout[phase].total()
        return sum(sides) if self.colocated else max(sides)

    def cache_limits(self, before_trainer: bool) -> CacheLimits:
        """Returns the limits for a sampler that has loaded its weights, sparing what both engines have to allocate."""
        sampling = self.rollout["rollout"]
        spare = int(self.hardware.gpu_bytes * _HEADROOM) + _CUDA_GRAPHS + sampling[kind.ACTIVATIONS]
        trainer = self.trainer["rollout"].total() if self.colocated and before_trainer else 0
        return CacheLimits(self.least_cache_bytes, spare + sampling[kind.LOGITS] + trainer, self.most_cache_bytes)

    def faults(self) -> list[str]:
        """Returns a sentence for each way in which the run does not fit."""
        hardware = self.hardware
        faults = []
        if hardware.gpus and self.devices > hardware.gpus:
            faults.append(f"The layout takes {self.devices} GPUs, and memory.gpus is {hardware.gpus}.")
        phase = max(PHASES, key=self.device)
        if hardware.gpu and self.device(phase) > hardware.gpu_bytes:
            need = self.device(phase) / GB
            has = hardware.gpu_bytes / GB
            faults.append(f"The {phase} phase needs {need:.1f} GB per GPU; the {hardware.gpu} has {has:.1f} GB.")
        if hardware.host_bytes and max(self.host.values()) > hardware.host_bytes:
            need = max(self.host.values()) / GB
            has = hardware.host_bytes / GB
            faults.append(f"A node needs {need:.1f} GB of host memory, and has {has:.1f} GB.")
        if hardware.host_bytes and self.route_bytes > (store := _OBJECT_STORE_SHARE * hardware.host_bytes):
            need = self.route_bytes / GB
            faults.append(f"The routes need {need:.1f} GB of host memory, and Ray's store gets {store / GB:.1f} GB.")
        if self.has_sampler and self.kv_cache_sequences < 1:
            faults.append("The KV cache does not hold one sequence of the longest length.")
        return faults

    def as_json(self) -> dict[str, Any]:
        """Returns what `plan --json` prints. A side's `base_bytes` are all that it computes with, shared or not."""

        def side(phases: Phases, base: int) -> dict[str, Any]:
            return {"base_bytes": base, "peak_bytes": _peak(phases), "phases": {k: dict(v) for k, v in phases.items()}}

        bases = (base_bytes(stage) + shared for stage, shared in zip(self.stages, self.shared_bytes, strict=True))
        cache = {"kv_cache_bytes": self.kv_cache_bytes, "kv_cache_sequences": self.kv_cache_sequences}
        return {
            "fits": not self.faults(),
            "faults": self.faults(),
            "hardware": vars(self.hardware),
            "devices": self.devices,
            "trainer": side(self.trainer, max(bases)) | {"shared_bytes": max(self.shared_bytes)},
            "rollout": side(self.rollout, base_bytes(self.rollout)) | cache,
            "device_bytes": {phase: self.device(phase) for phase in PHASES},
            "host_bytes": self.host,
            "route_bytes": self.route_bytes,
            "checkpoint_bytes": self.checkpoint_bytes,
            "sample_bytes": self.sample_bytes,
            "disk_bytes": self.disk_bytes,
        }


def base_bytes(phases: Phases) -> int:
    """Returns the bytes of frozen weights that a process allocates itself."""
    return phases["load"][kind.PACKED] + phases["load"][kind.UNQUANTIZED]


def _runtime(model: ModelFootprint, ranks: int, graphs: bool) -> int:
    return _CUDA_CONTEXT + _NCCL * (ranks > 1) + _CUDA_GRAPHS * graphs if model.gpu else _HOST_RUNTIME[False]


def _without_base(sizes: Counter[str]) -> Counter[str]:
    return Counter({name: size for name, size in sizes.items() if name not in (kind.PACKED, kind.UNQUANTIZED)})


def _trainer(model: ModelFootprint, layers: range, stage: int) -> Phases:
    config = model.config
    state = model.trainer_state(layers) + Counter({kind.RUNTIME: _runtime(model, config.trainer.workers, False)})
    state -= Counter({kind.PACKED: model.shared_bytes(layers)})
    work = Counter({kind.ACTIVATIONS: activations.training(model, layers, stage)})
    work[kind.DECODE_BUFFER] = model.decode_buffer()
    if layers.stop == model.architecture.layers:
        work[kind.LOGITS] = activations.training_logits(model)
    idle = _without_base(state) if config.cluster.offload else state
    # A GPU's tensors leave one at a time; on a CPU the copy that is written is in the same memory.
    copy = Counter() if model.gpu else Counter({kind.TRANSFER: state[kind.ADAPTER] * model.value_bytes // 4})
    return {"load": state, "rollout": idle, "train": state + work, "sync": idle + _bucket(model), "save": idle + copy}


def _bucket(model: ModelFootprint) -> Counter[str]:
    """Returns the bytes of a sync's largest bucket: as it travels, and once more as it is put together."""
    return Counter({kind.TRANSFER: 2 * model.largest_bucket_bytes()})


def _rollout(model: ModelFootprint, sequences: int, cache_bytes: int) -> Phases:
    config = model.config
    runtime = Counter({kind.RUNTIME: _runtime(model, config.rollout.ranks, True)})
    runtime += Counter({kind.WORKSPACE: activations.sampling_workspace(model)})
    state = model.rollout_state() + runtime
    work = Counter({kind.ACTIVATIONS: activations.sampling(model)})
    work[kind.LOGITS] = activations.sampling_logits(model, sequences)
    cached = state + Counter({kind.KV_CACHE: cache_bytes})
    asleep = (runtime if config.cluster.offload else state) if model.gpu else cached
    beside = asleep if config.cluster.colocate else cached + work  # on devices of its own it may sample ahead
    # A colocated trainer loads only after the sampler has released its cache.
    return {
        "load": state + work,
        "rollout": cached + work,
        "train": beside,
        "sync": cached + _bucket(model),
        "save": cached,
    }


def _cache_bytes(model: ModelFootprint, hardware: Hardware, stages: list[Phases], sequences: int) -> int:
    config = model.config
    if config.rollout.kv_cache_gb:
        return int(config.rollout.kv_cache_gb * GB)
    one = _sequence_bytes(model)
    room = _CPU_CACHE
    if model.gpu:
        beside = max(stage["rollout"].total() for stage in stages) if config.cluster.colocate else 0
        room = int(hardware.gpu_bytes * (1 - _HEADROOM)) - beside - _peak(_rollout(model, sequences, 0))
    return max(one, min(room, sequences * one))


def _sequence_bytes(model: ModelFootprint) -> int:
    """Returns the cache for one longest sequence, with room for vLLM's largest blocks and the one it keeps empty."""
    return model.cache_bytes(model.config.rollout.max_length + (256 if model.gpu else 8))


def _step_tokens(config: Config) -> int:
    """Returns the most tokens that a step's samples can have."""
    return config.episodes_per_step * config.rollout.max_length


def _route_bytes(model: ModelFootprint) -> int:
    """Returns the routes of the batches that exist at one time. A trainer rank copies only one layer of one pack."""
    rollout = model.config.rollout
    carried = rollout.extra_groups * rollout.group_size * rollout.max_length
    return ((1 + rollout.max_staleness) * _step_tokens(model.config) + carried) * model.route_bytes_per_token()


def _host(model: ModelFootprint, hardware: Hardware, trainer: Phases, rollout: Phases) -> dict[str, int]:
    config = model.config
    per_node = hardware.devices_per_node
    trainers = min(per_node, config.trainer.workers)
    samplers = min(per_node, config.rollout.workers * config.rollout.ranks)
    adapter = model.adapter_values() * model.value_bytes
    # Ray's object store keeps the pages of the adapter that is saved, and a checkpoint is written during any phase.
    saving = 2 * adapter + model.checkpoint_bytes() if trainers else 0
    resident = _DRIVER_AND_RAY + saving + _route_bytes(model)
    if not model.gpu:
        own = {phase: trainers * trainer[phase].total() + samplers * rollout[phase].total() for phase in PHASES}
        return {phase: resident + own[phase] for phase in PHASES}
    resident += (trainers + samplers) * _HOST_RUNTIME[True]
    if config.cluster.offload:
        resident += trainers * base_bytes(trainer) + samplers * (base_bytes(rollout) + rollout["load"][kind.ADAPTER])
    return dict.fromkeys(PHASES, resident)


def make_plan(config: Config, architecture: Architecture, formats: FormatLookup, hardware: Hardware) -> Plan:
    """Plans a run's memory from shapes alone. It also sizes the KV cache, unless `rollout.kv_cache_gb` does."""
    return plan_of(ModelFootprint(config, architecture, formats, hardware.gpu is not None), hardware)


def plan_of(model: ModelFootprint, hardware: Hardware) -> Plan:
    """Does what `make_plan` does, for a footprint that has been made already."""
    config = model.config
    rollout = config.rollout
    stage_layers = pipeline_stages(model.architecture, config.trainer.pp)
    stages = (
        [_trainer(model, layers, i) for i, layers in enumerate(stage_layers)]
        if config.trainer.workers
        else [_NO_ENGINE] * len(stage_layers)
    )
    under_way = rollout.prompts_per_step + rollout.extra_groups
    groups = -(-under_way // (max(1, rollout.workers) * rollout.dp))  # a group stays on one DP rank
    sequences = min(rollout.max_sequences, max(groups * rollout.group_size, -(-config.eval.size // rollout.dp)))
    one = _sequence_bytes(model)
    cache_bytes = _cache_bytes(model, hardware, stages, sequences) if rollout.workers else 0
    sampler = _rollout(model, sequences, cache_bytes) if rollout.workers else _NO_ENGINE
    checkpoint = model.checkpoint_bytes()
    saves = -(-config.run.steps // (config.checkpoint.every or max(1, config.run.steps)))
    # Beside those that are kept: one that is being written, and two that the guard may need.
    on_disk = min(saves, config.checkpoint.keep + 3) if config.checkpoint.keep else saves
    samples = config.run.steps * _step_tokens(config) * _SAMPLE_BYTES_PER_TOKEN
    return Plan(
        hardware=hardware,
        colocated=config.cluster.colocate,
        stages=stages,
        rollout=sampler,
        host=_host(model, hardware, max(stages, key=_peak), sampler),
        devices=config.devices,
        shared_bytes=[model.shared_bytes(layers) for layers in stage_layers],
        kv_cache_bytes=cache_bytes,
        least_cache_bytes=cache_bytes if rollout.kv_cache_gb else one,
        most_cache_bytes=cache_bytes if rollout.kv_cache_gb else sequences * one,
        kv_cache_sequences=cache_bytes // one * rollout.dp,
        route_bytes=_route_bytes(model),
        checkpoint_bytes=checkpoint,
        sample_bytes=samples,
        disk_bytes=on_disk * checkpoint + 2 * model.adapter_values() * model.value_bytes + samples,
    )
