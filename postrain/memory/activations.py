"""Estimates of the memory that lives only during a pass. benchmarks/layer_memory.py measures them on a CPU."""

from postrain.memory.footprint import ModelFootprint
from postrain.models.attention.base import ActivationBytes, MicroBatch
from postrain.models.kernels import uses_fused_kernels
from postrain.nvfp4.codec import HEAD_STRETCH_VALUES

_BUSIEST_RANK = 2  # how many times its even share of tokens an expert-parallel rank is assumed to get
_FRAGMENTATION = 1.25  # the allocator holds freed blocks that are too small for the next tensor
_LOGIT_COPIES = 5  # scaled, normalized, exponentiated, and the gradients of these


def pack_tokens(model: ModelFootprint) -> int:
    """Returns the most tokens that one micro-batch can have."""
    trainer = model.config.trainer
    rollout = model.config.rollout
    in_step = rollout.prompts_per_step * rollout.group_size * rollout.max_length
    return max(min(trainer.micro_batch_tokens, in_step), rollout.max_length)


def _micro_batch(model: ModelFootprint) -> MicroBatch:
    return MicroBatch(
        tokens=pack_tokens(model),
        hidden=model.architecture.hidden,
        tp=model.config.trainer.tp,
        value_bytes=model.value_bytes,
        gpu=model.gpu,
        fused_kernels=uses_fused_kernels(model.config, model.gpu),
    )


def _mlp(model: ModelFootprint, batch: MicroBatch, routed: bool) -> ActivationBytes:
    experts = model.architecture.experts
    size = batch.value_bytes
    width = (experts.shared_width if routed else model.architecture.dense_width) // batch.tp
    kept = batch.tokens * (batch.hidden + 4 * width) * size if width else 0
    if not routed:
        return ActivationBytes(kept, kept)
    rows = batch.tokens // batch.tp * experts.top_k * min(model.config.trainer.ep, _BUSIEST_RANK)
    return ActivationBytes(kept + rows * (batch.hidden + 6 * experts.width) * size, 4 * rows * batch.hidden * size)


def _layer(model: ModelFootprint, batch: MicroBatch, routed: bool) -> ActivationBytes:
    attention = model.architecture.attention.activation_bytes(batch)
    mlp = _mlp(model, batch, routed)
    norms = 2 * 4 * batch.tokens // batch.tp * batch.hidden
    return ActivationBytes(norms + attention.kept + mlp.kept, max(attention.working - mlp.kept, mlp.working))


def training(model: ModelFootprint, layers: range, stage: int) -> int:
    """Estimates the peak bytes of activations on a trainer rank whose pipeline `stage` has these `layers`."""
    return int(_FRAGMENTATION * _training_tensors(model, layers, stage))


def _training_tensors(model: ModelFootprint, layers: range, stage: int) -> int:
    trainer = model.config.trainer
    batch = _micro_batch(model)
    kinds = {routed: _layer(model, batch, routed) for routed in (False, True)}
    costs = [kinds[layer in model.architecture.experts.layers] for layer in layers]
    in_flight = trainer.pp - stage  # micro-batches that a pipeline stage has started and not finished
    if not trainer.recompute:
        return in_flight * sum(cost.kept for cost in costs) + max(cost.working for cost in costs)
    inputs = len(layers) * batch.tokens // batch.tp * batch.hidden * batch.value_bytes
    inputs += sum(model.architecture.attention.bytes_kept_despite_recompute(batch, layer) for layer in layers)
    return in_flight * inputs + max(cost.kept + cost.working for cost in costs)


def training_logits(model: ModelFootprint) -> int:
    chunk = min(model.config.trainer.logit_chunk_tokens, pack_tokens(model))
    return _LOGIT_COPIES * 4 * chunk * model.architecture.vocab


def _widest_sampling_tensor(model: ModelFootprint) -> int:
    architecture = model.architecture
    rollout = model.config.rollout
    routed = rollout.dp * architecture.experts.top_k * architecture.hidden  # the experts get all DP ranks' tokens
    widest = max(architecture.dense_width // rollout.tp, routed)
    return rollout.batch_tokens * widest * model.value_bytes


def sampling(model: ModelFootprint) -> int:
    """Estimates a sampler rank's activations as four of its widest tensor. On a GPU, two are in the workspace."""
    return (2 if model.gpu else 4) * _widest_sampling_tensor(model)


def sampling_workspace(model: ModelFootprint) -> int:
    """Estimates what vLLM's GPU kernels allocate once and keep, also while the sampler sleeps."""
    buffers = model.architecture.attention.sampler_buffer_bytes()
    buffers += model.has_quantized_head * HEAD_STRETCH_VALUES * model.value_bytes
    return 2 * _widest_sampling_tensor(model) + buffers if model.gpu else 0


def sampling_logits(model: ModelFootprint, sequences: int) -> int:
    return _LOGIT_COPIES * 4 * sequences * model.architecture.vocab
