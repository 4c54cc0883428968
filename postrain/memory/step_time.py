"""Estimates how long a step takes on GPUs, by counting each rank's operations and bytes.

The counts follow from the model's shapes. The shares of a GPU's peak rates that turn them into seconds are assumptions,
which no run of postrain has confirmed. They serve to rank layouts.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from postrain.memory.activations import pack_tokens
from postrain.memory.footprint import ADAPTER, PACKED, ModelFootprint
from postrain.memory.hardware import GB, GPUS, Hardware
from postrain.memory.plan import Plan

_LENGTH_SHARE = 0.6  # of the longest prompt and completion, that a sample has

# Shares of the peak rates. Those of decoding give the throughput that SGLang reports for GLM-5.2 on 8 B200s.
_MATMUL_SHARE = 0.45
_SPARSE_ATTENTION_SHARE = 0.05  # in the trainer, whose kernels gather each query's keys
_STREAMING_SHARE = 0.7  # of the memory's bandwidth, for weights and activations
_CACHE_SHARE = 0.25  # the same for the KV cache, whose blocks are scattered
_LINK_SHARE = 0.7

_NETWORK_BANDWIDTH = 50e9  # per GPU, between nodes
_COLLECTIVE_S = 10e-6  # the least that one takes within a node
_NETWORK_COLLECTIVE_S = 40e-6
_OPERATORS_PER_S = 225_000  # that the trainer's Python launches

# By the trace of an update that benchmarks/traced_update.py makes.
_LAYER_OPERATORS = 300  # in one pass through a layer
_ATTENTION_BACKWARD = 2.5  # forward passes that its backward pass is worth
_ELEMENTWISE_VECTORS = 270  # of the residual stream's width, that one pass through a layer moves for a token


class StepTime(NamedTuple):
    """The estimated seconds of a step's sampling and of its update."""

    sampling_s: float
    update_s: float
    overlapped: bool  # the next batch is sampled during the update

    @property
    def step_s(self) -> float:
        return max(self.sampling_s, self.update_s) if self.overlapped else self.sampling_s + self.update_s


def step_time(model: ModelFootprint, plan: Plan) -> StepTime:
    """Estimates a step without its rewards, evaluation, sync and saving."""
    sampling = 0.0 if model.config.is_sft else _sampling_seconds(model, plan)
    return StepTime(sampling, update_seconds(model, plan.hardware), model.config.rollout.max_staleness > 0)


def assumptions(model: ModelFootprint, hardware: Hardware) -> Iterator[str]:
    """Yields what the estimates take for granted, as sentences."""
    prompt, completion = assumed_lengths(model)
    yield f"Every sample has {prompt} + {completion} tokens, {_LENGTH_SHARE:.0%} of the limits, and is trained on."
    yield "The experts get an even load. Rewards, evaluation, the sync and saving take no time."
    sparse = model.architecture.attention.has_sparse_kernels
    yield (
        f"Matrix products reach {_MATMUL_SHARE:.0%} of the {hardware.rated_as}'s peak"
        + (f", and the trainer's sparse attention {_SPARSE_ATTENTION_SHARE:.0%}." if sparse else ".")
    )
    yield f"Weights are read at {_STREAMING_SHARE:.0%} of its bandwidth, and the KV cache at {_CACHE_SHARE:.0%}."
    yield f"Collectives reach {_LINK_SHARE:.0%} of NVLink, or of {_NETWORK_BANDWIDTH / GB:.0f} GB/s a GPU across nodes."


def assumed_lengths(model: ModelFootprint) -> tuple[int, int]:
    """Returns the tokens of every prompt and of every completion."""
    rollout = model.config.rollout
    return math.ceil(_LENGTH_SHARE * rollout.max_prompt_tokens), math.ceil(_LENGTH_SHARE * rollout.max_tokens)


def _collective_seconds(hardware: Hardware, ranks: int, size: float) -> float:
    """Estimates an all-gather, reduce-scatter or all-to-all among neighbouring ranks, over `size` bytes on each."""
    if ranks == 1:
        return 0
    nvlink = size * (1 - 1 / ranks) / GPUS[hardware.rated_as].nvlink_bandwidth
    if ranks <= hardware.devices_per_node:
        return _COLLECTIVE_S + nvlink / _LINK_SHARE
    network = size * (1 - hardware.devices_per_node / ranks) / _NETWORK_BANDWIDTH
    return _NETWORK_COLLECTIVE_S + max(nvlink, network) / _LINK_SHARE


def forward_seconds(model: ModelFootprint, hardware: Hardware, tokens: float, context: int, decoding: bool) -> float:
    """Estimates one forward pass of a sampler replica, in which each DP rank has `tokens` tokens."""
    architecture = model.architecture
    attention = architecture.attention
    experts = architecture.experts
    rollout = model.config.rollout
    gpu = GPUS[hardware.rated_as]
    state = model.rollout_state()
    routed = model.routed_experts(range(architecture.layers), rollout.ranks).total()
    unused = (1 - experts.top_k / experts.count) ** (tokens * rollout.dp)  # the experts that no token has chosen
    weights = state.total() - state[ADAPTER] - unused * routed
    cache = tokens * attention.cache_bytes_read(architecture.layers, rollout.tp, model.value_bytes, context) * decoding
    flops = tokens * (2 * model.active_parameters() + attention.flops_per_token(architecture.layers, context))
    stream = tokens * architecture.hidden * model.value_bytes
    # Attention and the MLP each end in an all-reduce, which moves its tensor twice. With DP, the experts also gather
    # all ranks' tokens and scatter the sums.
    all_reduce = _collective_seconds(hardware, rollout.tp, 2 * stream)
    gather = _collective_seconds(hardware, rollout.ranks, rollout.dp * stream) if rollout.dp > 1 else 0
    return (
        (weights / _STREAMING_SHARE + cache / _CACHE_SHARE) / gpu.memory_bandwidth
        + flops / rollout.tp / (_MATMUL_SHARE * gpu.flops)
        + 2 * (architecture.layers * all_reduce + len(experts.layers) * gather)
    )


def _sampling_seconds(model: ModelFootprint, plan: Plan) -> float:
    """Estimates the busiest DP rank's time, with as many sequences at once as its cache holds."""
    rollout = model.config.rollout
    prompt, completion = assumed_lengths(model)
    groups = math.ceil(rollout.prompts_per_step / (rollout.workers * rollout.dp))
    samples = groups * rollout.group_size
    cached = plan.kv_cache_bytes // model.cache_bytes(prompt + completion)
    running = max(1, min(samples, cached, rollout.max_sequences))
    chunks = math.ceil(groups * prompt / rollout.batch_tokens)  # a group's prompt is computed once
    prefill = chunks * forward_seconds(model, plan.hardware, groups * prompt / chunks, prompt // 2, decoding=False)
    token = forward_seconds(model, plan.hardware, running, prompt + completion // 2, decoding=True)
    return prefill + samples / running * completion * token


def pack_seconds(model: ModelFootprint, hardware: Hardware, tokens: float) -> dict[str, float]:
    """Estimates the parts of one pack's forward and backward passes through all layers, on one of its ranks."""
    architecture = model.architecture
    attention = architecture.attention
    experts = architecture.experts
    trainer = model.config.trainer
    gpu = GPUS[hardware.rated_as]
    forwards = 1 + trainer.recompute
    passes = forwards + 1  # the base is frozen, so its backward pass is one product, like its forward pass
    own = tokens / trainer.tp
    vector = architecture.hidden * model.value_bytes
    attending = own * attention.flops_per_token(architecture.layers, sum(assumed_lengths(model)) // 2)
    attention_share = _SPARSE_ATTENTION_SHARE if attention.has_sparse_kernels else _MATMUL_SHARE
    # A packed weight is read, written to the decode buffer in 16 bits, and read from there.
    decoded = 8 * model.trainer_state(range(architecture.layers))[PACKED]
    elementwise = own * architecture.layers * _ELEMENTWISE_VECTORS * vector
    # Attention and the MLP each gather and scatter the tokens. Sparse attention also trades heads for tokens.
    exchanges = 4 + attention.has_sparse_kernels
    tensor_parallel = exchanges * architecture.layers * _collective_seconds(hardware, trainer.tp, tokens * vector)
    expert_parallel = 2 * len(experts.layers) * _collective_seconds(hardware, trainer.ep, own * experts.top_k * vector)
    return {
        "attention": (forwards + _ATTENTION_BACKWARD) * attending / (attention_share * gpu.flops),
        "products": passes * own * 2 * model.active_parameters() / (_MATMUL_SHARE * gpu.flops),
        "memory": passes * (decoded + elementwise) / (_STREAMING_SHARE * gpu.memory_bandwidth),
        "collectives": passes * (tensor_parallel + expert_parallel),
        "launches": passes * architecture.layers * _LAYER_OPERATORS / _OPERATORS_PER_S,
    }


def update_seconds(model: ModelFootprint, hardware: Hardware) -> float:
    """Estimates a step's updates. Their time does not depend on the sampler's layout."""
    config = model.config
    trainer = config.trainer
    tokens = config.episodes_per_step * sum(assumed_lengths(model))
    replicas = trainer.workers // (trainer.tp * trainer.pp)
    per_replica = tokens / config.algo.minibatches / replicas
    packs = math.ceil(per_replica / pack_tokens(model))
    stage = sum(pack_seconds(model, hardware, per_replica / packs).values()) / trainer.pp
    # A pass without a gradient, for the reference or a teacher, counts as one of those that an update makes.
    scoring = (bool(config.algo.kl.coef) + bool(config.teacher.adapter)) / (2 + trainer.recompute)
    return (config.algo.epochs + scoring) * config.algo.minibatches * (packs + trainer.pp - 1) * stage
