"""What tilelang's kernels for sparse attention compute, in PyTorch, so that the fused path has values on a CPU.

Like the kernel, the backward pass takes the output and the log-sums on trust, so wrong ones give wrong gradients.
"""

import torch

VALUE_WIDTH = 512


def _scores(q, kv, indices, scale):
    """Returns `[rows, heads, keys]` scores, which are -inf for the keys that a row has not chosen, and the keys."""
    assert all(each.is_contiguous() for each in (q, kv, indices)) and indices.dtype == torch.int32
    keys = kv.float().flatten(0, -2)
    chosen = (indices.flatten(0, -2)[:, :, None] == torch.arange(len(keys))).any(1)
    return (q.float().flatten(0, -3) @ keys.T * scale).masked_fill(~chosen[:, None], -torch.inf), keys


def install(sparse_mla):
    """Replaces the kernels in Megatron's module. Returns a list, to which each call adds "forward" or "backward"."""
    launched = []

    def forward(q, kv, indices, sm_scale):
        launched.append("forward")
        scores, keys = _scores(q, kv, indices, sm_scale)
        output = scores.softmax(-1) @ keys[:, :VALUE_WIDTH]
        return output.view(*q.shape[:-1], -1).to(q.dtype), scores.logsumexp(-1).view(q.shape[:-1])

    def delta_of(o, do):
        assert o.is_contiguous() and do.is_contiguous()
        return (o.float() * do.float()).sum(-1)

    def backward(q, kv, o, do, indices, lse, sm_scale, delta=None):
        launched.append("backward")
        delta = delta_of(o, do) if delta is None else delta
        scores, keys = _scores(q, kv, indices, sm_scale)
        output_grad = do.float().flatten(0, -3)
        weights = (scores - lse.flatten(0, -2)[..., None]).exp()
        score_grad = weights * (output_grad @ keys[:, :VALUE_WIDTH].T - delta.flatten(0, -2)[..., None]) * sm_scale
        key_grad = torch.einsum("rhk,rhd->kd", score_grad, q.float().flatten(0, -3))
        key_grad[:, :VALUE_WIDTH] += torch.einsum("rhk,rhd->kd", weights, output_grad)
        return (score_grad @ keys).view(q.shape).to(q.dtype), key_grad.view(kv.shape).to(kv.dtype)

    sparse_mla.sparse_mla_fwd_interface = forward
    sparse_mla.sparse_mla_delta = delta_of
    sparse_mla.sparse_mla_bwd = backward
    return launched


def install_indexer(indexer):
    """Does the same for the indexer. Each call adds the number of keys that it had to score, over all its queries."""
    pairs = []

    def logits(q, kv, weights, starts, ends, clean_logits, use_relu):
        assert clean_logits and use_relu and starts.dtype == ends.dtype == torch.int32
        pairs.append((ends - starts).sum().item())
        places = torch.arange(len(kv))
        scores = ((q @ kv.T).relu() * weights[..., None]).sum(1)
        return scores.masked_fill((places < starts[:, None]) | (places >= ends[:, None]), -torch.inf)

    indexer.indexer_fwd_interface = logits
    return pairs
