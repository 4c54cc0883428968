"""DeepSeek sparse attention (DSA), split by tokens across tensor-parallel ranks.

Tensor parallelism gives each rank a few heads of all tokens. That saves sparse attention little: most of its time goes
into fetching the keys that each token has chosen, which all heads share, and the indexer has no such heads to split.
So the ranks trade heads for tokens around it, as in DeepSpeed-Ulysses. Each has all the keys.

Rank `r` takes tokens `r`, `r + tp`, `r + 2 * tp` and so on. Late tokens have more keys than early ones, so consecutive
runs of tokens would leave some ranks waiting for others.
"""

from itertools import accumulate, pairwise
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.experimental_attention_variant import dsa, dsa_kernels
from torch import Tensor
from torch.distributed import ProcessGroup

from postrain.models.attention.sparse_latent import INDEXER_BLOCK_TOKENS
from postrain.trainer.packing import Segment


def _own_tokens(rows: Tensor, group: ProcessGroup) -> Tensor:
    return rows[group.rank() :: group.size()].contiguous()


def _all_tokens(rows: Tensor, group: ProcessGroup) -> Tensor:
    """Joins the consecutive runs of tokens that sequence parallelism gives the ranks."""
    joined: Tensor = tensor_parallel.gather_from_sequence_parallel_region(rows, group=group)
    return joined


def _heads_to_tokens(x: Tensor, group: ProcessGroup) -> Tensor:
    """Exchanges `[tokens, heads / tp, width]` for `[tokens / tp, heads, width]`."""
    by_receiver = x.unflatten(0, (-1, group.size())).transpose(0, 1)
    by_sender: Tensor = tensor_parallel.all_to_all(group, by_receiver)
    return by_sender.transpose(0, 1).flatten(1, 2)


def _tokens_to_heads(x: Tensor, group: ProcessGroup) -> Tensor:
    """Exchanges `[tokens / tp, heads, width]` for `[tokens, heads / tp, width]`."""
    by_receiver = x.unflatten(1, (group.size(), -1)).transpose(0, 1)
    by_sender: Tensor = tensor_parallel.all_to_all(group, by_receiver)
    return by_sender.transpose(0, 1).flatten(0, 1)


class TokenParallelIndexer(dsa.DSAIndexer):
    """Megatron's indexer, choosing keys for this rank's tokens only."""

    @torch.no_grad()
    def forward(self, hidden: Tensor, query_latent: Tensor, params: Any) -> Tensor:
        """Returns the places in the pack of the keys that each token attends to, as `[1, tokens / tp, top_k]`.

        A token with fewer keys than that has -1 for the rest. `hidden` is `[tokens / tp, 1, hidden]` and `query_latent`
        is `[tokens / tp, q_rank]`, both of this rank's consecutive run. `params` describes the pack.
        """
        group = self.pg_collection.tp
        depths = params.pack.depths
        own_depths = _own_tokens(depths, group)
        queries, _ = self.linear_wq_b(_own_tokens(_all_tokens(query_latent, group), group))
        queries = self._rotated(queries.view(-1, 1, self.index_n_heads, self.index_head_dim), own_depths, params)
        keys = _all_tokens(self.k_norm(self.linear_wk(hidden)[0]), group)
        keys = self._rotated(keys[:, :, None], depths, params)[:, :, 0]
        weights = self._project_indexer_weights(hidden) * self.index_n_heads**-0.5 * self.softmax_scale
        weights = _own_tokens(_all_tokens(weights, group), group)
        if params.pack.branches:
            return self._top_keys_by_segment(queries, keys, weights, own_depths, params.pack.segments)
        places = _own_tokens(torch.arange(len(depths), device=depths.device), group)
        return self._top_keys(queries, keys, weights, starts=(places - own_depths).int(), ends=(places + 1).int())

    def _rotated(self, x: Tensor, depths: Tensor, params: Any) -> Tensor:
        table = self.rotary_pos_emb(params.max_seqlen_q, packed_seq=True)
        angles, scale = (table, 1.0) if self.config.rope_type == "rope" else table
        rotated: Tensor = self._apply_rope(x, angles[depths], scale)
        return rotated

    def _top_keys_by_segment(
        self, queries: Tensor, keys: Tensor, weights: Tensor, depths: Tensor, segments: list[Segment]
    ) -> Tensor:
        """Picks for one segment at a time. The kernels take one run of keys, and a branch lies apart from its trunk."""
        group = self.pg_collection.tp
        lengths = [segment.length for segment in segments]
        places = torch.arange(len(keys), device=keys.device, dtype=torch.int32).split(lengths)
        own_bounds = [len(range(group.rank(), end, group.size())) for end in (0, *accumulate(lengths))]
        chosen = places[0].new_full((1, len(queries), min(self.index_topk, len(keys))), -1)
        for number, (start, end) in enumerate(pairwise(own_bounds)):
            if end > start:
                context = torch.cat([places[i] for i in (*segments[number].after, number)])
                ends = (depths[start:end] + 1).int()
                found = self._top_keys(queries[start:end], keys[context], weights[start:end], 0 * ends, ends)
                chosen[:, start:end, : found.shape[2]] = context[found].masked_fill_(found < 0, -1)
        return chosen

    def _top_keys(self, queries: Tensor, keys: Tensor, weights: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        """Picks each query's best keys among those from its start to just before its end."""
        config = self.config
        scoring = queries, keys, weights, self.index_topk
        relu = config.dsa_indexer_scoring_relu
        chosen: Tensor
        if dsa_kernels.use_fused_dsa_kernels(config) and (
            fused := dsa_kernels.run_fused_qk_topk(config, *scoring, starts, ends, INDEXER_BLOCK_TOKENS, use_relu=relu)
        ):
            chosen, _ = fused
        else:
            _, chosen = dsa.fused_qk_topk_naive(*scoring, varlen_starts=starts, varlen_ends=ends, use_relu=relu)
        return chosen


class TokenParallelSparseAttention(dsa.DSAttention):
    """The core of absorbed latent attention. It computes all heads for this rank's tokens."""

    consumes_absorbed_v_up_projection = False  # Megatron then projects the latents up, for this rank's heads

    def forward(self, query: Tensor, key: Tensor, *, x: Tensor, qr: Tensor, packed_seq_params: Any, **_: Any) -> Tensor:
        """Returns the `[tokens, heads / tp * kv_rank]` weighted sums of the chosen keys' latents.

        `query` is `[tokens, heads / tp, kv_rank + rope_dim]`, and `key` has one head. `x` and `qr` are the indexer's
        inputs. The keys' gradient covers only this rank's tokens; Megatron sums it where it has gathered them.
        """
        group = self.pg_collection.tp
        chosen = self._chosen_keys(x, qr, packed_seq_params)
        mixed = self._attend(_heads_to_tokens(query, group)[:, None], key[:, None], chosen)
        return _tokens_to_heads(mixed.squeeze(1), group).flatten(1)

    def _chosen_keys(self, hidden: Tensor, query_latent: Tensor, params: Any) -> Tensor:
        """Returns the choice of this layer's indexer, or of the earlier one that it borrows from.

        Choices are kept on `params`, which lasts for one pack's forward and backward pass. So recomputation, which
        goes through the layers backwards, finds them all and runs no indexer.
        """
        choices: dict[int, Tensor] = vars(params).setdefault("chosen_keys", {})
        if self.indexer is not None and self.layer_number not in choices:
            choices[self.layer_number] = self.indexer(hidden, query_latent, params)
        return choices[self.source_layer]

    def _attend(self, query: Tensor, key: Tensor, chosen: Tensor) -> Tensor:
        arguments = query, key, chosen, self.softmax_scale, self.config.kv_lora_rank
        mixed: Tensor | None = None
        if dsa_kernels.use_fused_dsa_kernels(self.config):
            mixed = dsa_kernels.run_fused_absorbed_sparse_attention(self.config, *arguments)
        if mixed is None:
            # The choice is causal already. Megatron's default mask would take the rows for consecutive tokens.
            nothing_hidden = torch.zeros(len(key), device=key.device).expand(len(query), -1)
            mixed = dsa._unfused_absorbed_dsa_fn(*arguments, mask=nothing_hidden)
        return mixed
