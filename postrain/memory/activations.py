"""Estimates of the memory that lives only during a pass. benchmarks/layer_memory.py measures them on a CPU."""

from postrain.memory.footprint import Model
from postrain.models.architecture import GroupedQueryAttention, SparseLatentAttention
from postrain.models.kernels import uses_sparse_kernels

_BUSIEST_RANK = 2  # how many times its even share of tokens an expert-parallel rank is assumed to get
_INDEXER_BLOCK_TOKENS = 8192  # the queries that Megatron's fused indexer scores at a time
_FRAGMENTATION = 1.25  # the allocator holds freed blocks that are too small for the next tensor
_KERNEL_BUFFERS = {False: 170_000_000, True: 1_400_000_000}  # without and with sparse attention, as simulated
_LOGIT_COPIES = 5  # scaled, normalized, exponentiated, and the gradients of these


def pack_tokens(model: Model) -> int:
    """The most tokens in one micro-batch."""
    trainer = model.config.trainer
    rollout = model.config.rollout
    in_step = rollout.prompts_per_step * rollout.group_size * rollout.max_length
    return max(min(trainer.micro_batch_tokens, in_step), rollout.max_length)


def _attention(model: Model, tokens: int, tp: int) -> tuple[int, int]:
    """What a layer's attention keeps for its backward pass, and what it needs on top while it runs."""
    attention = model.architecture.attention
    size = model.value_bytes
    hidden = model.architecture.hidden
    heads = attention.heads // tp
    if isinstance(attention, GroupedQueryAttention):
        queries = heads * attention.head_dim
        keys = max(1, attention.kv_heads // tp) * attention.head_dim
        core = 2 * (queries + keys) * (size if model.gpu else 4)
        normed = 4 * (queries + keys) * attention.qk_norm
        return tokens * (core + normed + (hidden + queries) * size), 2 * tokens * core
    if not isinstance(attention, SparseLatentAttention):  # the values are padded to the keys' width
        core = 4 * heads * (attention.nope_dim + attention.rope_dim) * (size if model.gpu else 4)
        others = hidden // tp + 3 * (attention.q_rank + attention.kv_rank) + heads * attention.v_dim
        return tokens * (core + others * size), tokens * core
    latent = attention.kv_rank + attention.rope_dim
    kept = tokens * (hidden // tp + 3 * attention.q_rank + heads * (attention.kv_rank + attention.v_dim)) * size
    kept += tokens * heads * (attention.nope_dim + attention.rope_dim + latent) * size  # queries, plain and absorbed
    if uses_sparse_kernels(model.config, model.architecture, model.gpu):
        core = tokens * max(16, heads) * (latent + attention.kv_rank) * size + 4 * tokens * attention.index_topk
        return kept + core, max(2 * core, 8 * min(tokens, _INDEXER_BLOCK_TOKENS) * tokens)
    scores = heads * tokens * tokens
    core = 4 * tokens * heads * latent + (9 + size) * scores
    return kept + core, max(16 * scores, 8 * attention.index_heads * tokens * tokens - core)


def _mlp(model: Model, layer: int, tokens: int, tp: int, ep: int) -> tuple[int, int]:
    architecture = model.architecture
    experts = model.architecture.experts
    size = model.value_bytes
    hidden = architecture.hidden
    sparse = layer in experts.layers
    width = (experts.shared_width if sparse else architecture.dense_width) // tp
    kept = tokens * (hidden + 4 * width) * size if width else 0
    if not sparse:
        return kept, kept
    rows = tokens // tp * experts.top_k * min(ep, _BUSIEST_RANK)
    return kept + rows * (hidden + 6 * experts.width) * size, 4 * rows * hidden * size


def _layer(model: Model, layer: int, tokens: int, tp: int, ep: int) -> tuple[int, int]:
    attention, attention_work = _attention(model, tokens, tp)
    mlp, mlp_work = _mlp(model, layer, tokens, tp, ep)
    norms = 2 * 4 * tokens // tp * model.architecture.hidden
    return norms + attention + mlp, max(attention_work - mlp, mlp_work)


def training(model: Model, layers: range, stage: int) -> int:
    return int(_FRAGMENTATION * _training_tensors(model, layers, stage))


def _training_tensors(model: Model, layers: range, stage: int) -> int:
    trainer = model.config.trainer
    tokens = pack_tokens(model)
    costs = [_layer(model, layer, tokens, trainer.tp, trainer.ep) for layer in layers]
    in_flight = trainer.pp - stage  # micro-batches that a pipeline stage has started and not finished
    if not trainer.recompute:
        return in_flight * sum(kept for kept, _ in costs) + max(work for _, work in costs)
    inputs = len(layers) * tokens // trainer.tp * model.architecture.hidden * model.value_bytes
    attention = model.architecture.attention
    if isinstance(attention, SparseLatentAttention):  # the keys that each indexer picked
        inputs += 4 * tokens * min(tokens, attention.index_topk) * sum(attention.has_indexer[i] for i in layers)
    return in_flight * inputs + max(kept + work for kept, work in costs)


def training_logits(model: Model) -> int:
    chunk = min(model.config.trainer.logit_chunk_tokens, pack_tokens(model))
    return _LOGIT_COPIES * 4 * chunk * model.architecture.vocab


def _widest_sampling_tensor(model: Model) -> int:
    architecture = model.architecture
    rollout = model.config.rollout
    widest = max(architecture.dense_width // rollout.tp, architecture.experts.top_k * architecture.hidden)
    return rollout.batch_tokens * widest * model.value_bytes


def sampling(model: Model) -> int:
    """On a GPU, two of the four are in the workspace."""
    return (2 if model.gpu else 4) * _widest_sampling_tensor(model)


def sampling_workspace(model: Model) -> int:
    """What vLLM's GPU kernels allocate once and keep, also while the sampler sleeps."""
    sparse = isinstance(model.architecture.attention, SparseLatentAttention)
    return 2 * _widest_sampling_tensor(model) + _KERNEL_BUFFERS[sparse] if model.gpu else 0


def sampling_logits(model: Model, sequences: int) -> int:
    return _LOGIT_COPIES * 4 * sequences * model.architecture.vocab
