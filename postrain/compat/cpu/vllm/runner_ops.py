"""The bookkeeping that vLLM's CPU model runner expects from its C++ library.

`rows` gives each request of the batch its row in the runner's state tables. `bounds` gives its tokens in the step's
flat tensors. There is no speculative decoding, so a request gains at most one token per step.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from postrain.cpu_kernels.rowwise import draw


def _tokens(rows: Tensor, bounds: Tensor, computed: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the position of each token of the step."""
    counts = bounds[: len(rows) + 1].diff().long()
    shift = (computed[rows] - bounds[: len(rows)]).repeat_interleave(counts)
    return rows.repeat_interleave(counts), torch.arange(len(shift)) + shift


def gather_block_table_cpu(table: Tensor, out: Tensor, rows: Tensor, _block_counts: Tensor, padded: int) -> None:
    out[:padded] = 0
    out[: len(rows)] = table[rows]


def compute_slot_mapping_cpu(
    table: Tensor, out: Tensor, rows: Tensor, bounds: Tensor, positions: Tensor, size: int, enabled: bool, pad: int
) -> None:
    out[:] = pad
    if enabled:
        owners = rows.repeat_interleave(bounds[: len(rows) + 1].diff().long())
        positions = positions[: len(owners)]
        out[: len(owners)] = table[owners, positions // size].long() * size + positions % size


def prepare_prefill_inputs_cpu(
    input_ids: Tensor, _next: Tensor, rows: Tensor, bounds: Tensor, ids: Tensor, prompt_lengths: Tensor, done: Tensor
) -> None:
    owners, positions = _tokens(rows, bounds, done)
    (in_prompt,) = torch.where(positions < prompt_lengths[owners])
    input_ids[in_prompt] = ids[owners[in_prompt], positions[in_prompt]]


def prepare_pos_seq_lens_cpu(rows: Tensor, bounds: Tensor, done: Tensor, positions: Tensor, lengths: Tensor) -> None:
    _, current = _tokens(rows, bounds, done)
    positions[: len(current)] = current
    lengths[:] = 0
    lengths[: len(rows)] = done[rows] + bounds[: len(rows) + 1].diff()


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor, rows: Tensor, sampled: Tensor, bounds: Tensor, lengths: Tensor, prompt_lengths: Tensor, *_: Any
) -> Tensor:
    """Feeds each decoding request its last sample. Returns the tokens whose logits are needed."""
    last = bounds[1 : len(rows) + 1].long() - 1
    (decoding,) = torch.where(lengths[: len(rows)] > prompt_lengths[rows])
    input_ids[last[decoding]] = sampled.flatten()[rows[decoding]].to(input_ids.dtype)
    return last


def get_prompt_logprobs_token_ids_cpu(_count: int, bounds: Tensor, rows: Tensor, done: Tensor, ids: Tensor) -> Tensor:
    owners, positions = _tokens(rows, bounds, done)
    return ids[owners, (positions + 1).clamp(max=ids.shape[1] - 1)].long()


def post_update_cpu(
    rows: Tensor,
    done: Tensor,
    last_sampled: Tensor,
    _penalty_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    _rejected: Tensor,
    bounds: Tensor,
    ids: Tensor,
    lengths: Tensor,
) -> None:
    done[rows] += bounds[: len(rows) + 1].diff()
    grown = rows[sampled_counts > 0]
    tokens = sampled[sampled_counts > 0, 0]
    last_sampled.flatten()[grown] = tokens
    ids[grown, lengths[grown].long()] = tokens.to(ids.dtype)
    lengths[grown] += 1


def gumbel_sample_cpu(
    logits: Tensor, rows: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, unscaled: bool, *_: Any
) -> Tensor:
    """Draws by the inverse distribution function: one number from each (seed, position), whatever else is batched."""
    (random,) = torch.where(temperatures[rows] > 0)
    all_random = len(random) == len(rows)
    tokens = torch.empty_like(random) if all_random else logits.argmax(1)
    scaled = (logits if all_random else logits[random]).float()
    if unscaled:
        scaled = scaled / temperatures[rows[random], None]
    keys = zip(seeds[rows[random]].tolist(), positions[random].tolist(), strict=True)
    uniform = [np.random.default_rng((seed % 2**64, position)).random() for seed, position in keys]
    tokens[random] = draw(scaled, torch.tensor(uniform, dtype=torch.float64))
    return tokens


def install() -> None:
    """Puts each function named `*_cpu` where vLLM looks for the C++ operation of that name, which the wheel lacks."""
    operations = {name: function for name, function in globals().items() if name.endswith("_cpu")}
    vars(torch.ops._C).update(operations, init_cpu_memory_env=lambda _numa_nodes: None)
