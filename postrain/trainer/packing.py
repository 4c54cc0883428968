"""Divides a step's samples into packs, the micro-batches, and lays each out as one row of tokens.

A pack is a row of trees. A tree is one sample, or a prompt followed by several completions of it: the prompt is then
computed once. So is a beginning that all of a pack's prompts have in common, such as a system prompt.
"""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, takewhile
from typing import NamedTuple

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from postrain.samples import Routes, Sample

Tree = list[int]  # indices of samples


class Segment(NamedTuple):
    """Tokens that see one another causally, and all of the earlier segments `after`."""

    length: int
    after: tuple[int, ...] = ()


class RouteSpan(NamedTuple):
    """The rows of a sample's routes that belong to one segment."""

    routes: Routes
    start: int
    end: int


def tree_tokens(samples: Sequence[Sample], tree: Tree) -> int:
    """Counts a tree's tokens. Nothing is predicted from a completion's last token, so it is left out."""
    return len(samples[tree[0]].prompt_ids) + sum(len(samples[index].completion.ids) - 1 for index in tree)


def _common_tokens(samples: Sequence[Sample], trees: Sequence[Tree]) -> int:
    """Counts the tokens that all trees' prompts begin with. Each prompt keeps its last token to itself."""
    columns = zip(*(samples[tree[0]].prompt_ids[:-1] for tree in trees), strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns)) if len(trees) > 1 else 0


def _trees(samples: Sequence[Sample], max_tokens: int, share: bool) -> list[Tree]:
    trees: list[Tree] = []
    for index, sample in enumerate(samples):
        same = share and index and sample.prompt_ids == samples[index - 1].prompt_ids
        if same and tree_tokens(samples, [*trees[-1], index]) <= max_tokens:
            trees[-1].append(index)
        else:
            trees.append([index])
    return trees


def plan_packs(samples: Sequence[Sample], max_tokens: int, replicas: int, share: bool) -> list[list[list[Tree]]]:
    """Divides the samples into packs of about equal size, and returns each data-parallel replica's.

    All replicas get the same number of packs, empty ones if need be, because they exchange tokens in every expert
    layer. A sample longer than `max_tokens` gets a pack to itself.
    """
    trees = _trees(samples, max_tokens, share)
    common = _common_tokens(samples, trees) if share else 0
    sized = [(tree_tokens(samples, tree) - common, tree) for tree in trees]
    max_tokens = max(1, max_tokens - common)
    sized.sort(key=lambda pair: -pair[0])
    count = _pack_count([size for size, _ in sized], max_tokens, replicas)
    packs: list[list[Tree]] = [[] for _ in range(count)]
    lightest_first = [(0, number) for number in range(count)]
    for size, tree in sized:
        tokens, number = lightest_first[0]
        packs[number].append(tree)
        heapq.heapreplace(lightest_first, (tokens + size, number))
    return [packs[replica::replicas] for replica in range(replicas)]


def _pack_count(sizes: Sequence[int], max_tokens: int, replicas: int) -> int:
    """Returns the fewest packs, a multiple of `replicas`, for which each size in turn fits into the lightest."""

    def suffice(count: int) -> bool:
        tokens = sorted(sizes[:count])  # a heap
        for size in sizes[count:]:
            if tokens[0] + size > max_tokens:
                return False
            heapq.heapreplace(tokens, tokens[0] + size)
        return True

    fewest = max(1, sum(min(size, max_tokens) for size in sizes) // (max_tokens * replicas))
    # More packs never make one heavier. The sizes fall, so one overflows only if all packs are over half full.
    counts = range(fewest * replicas, 2 * (fewest + 1) * replicas + 1, replicas)
    return counts[bisect_left(counts, True, key=suffice)]


@dataclass(eq=False)
class Pack:
    """One micro-batch: several samples laid out as one row of tokens.

    `indices` gives each of `samples` its place in the list that was packed. `positions` and `labels` have an entry for
    each sampled token, sample after sample, and `lengths` says how many each sample has.
    """

    indices: list[int]
    samples: list[Sample]
    segments: list[Segment]
    real_tokens: int  # the rest is padding
    input_ids: Tensor  # [1, tokens]
    depths: Tensor  # each token's position in its own sequence
    copies: Tensor  # how many samples each token stands for, which is 0 for padding
    positions: Tensor  # the tokens from which completion tokens are predicted
    labels: Tensor
    route_spans: list[RouteSpan]  # of the real tokens in order, or none without routing replay

    @cached_property
    def lengths(self) -> list[int]:
        return [len(sample.completion.sampled) for sample in self.samples]

    @cached_property
    def branches(self) -> bool:
        return any(segment.after for segment in self.segments)

    def routes_in(self, layer: int) -> Tensor:
        """Returns the experts that the sampler chose in a layer, as `[real tokens, top_k]` on the host.

        They are gathered when the layer runs, so that a rank never holds a copy of more than that.
        """
        rows = [routes[start:end, layer] for routes, start, end in self.route_spans]
        return torch.from_numpy(np.concatenate(rows, dtype=np.int16, casting="unsafe"))

    def per_token(self, values: Sequence[float | list[float]]) -> Tensor:
        """Returns `[sampled tokens]` from an entry for each sample: one value for all its tokens, or one for each."""
        parts = [np.broadcast_to(value, length) for value, length in zip(values, self.lengths, strict=True)]
        with np.errstate(over="ignore"):  # an infinite advantage stops the update, and the guard says why
            joined = np.concatenate([[], *parts]).astype(np.float32)
        return torch.from_numpy(joined).to(self.labels.device)

    def sequence_params(self) -> PackedSeqParams:
        """Returns Megatron's description of the pack, anew for each pass, as sparse attention keeps indices on it.

        Megatron hands it to every layer, also when it recomputes one, so it carries the pack. With branches Megatron
        sees one long sequence, and postrain's hook and attention do the rest.
        """
        lengths = [self.input_ids.shape[1]] if self.branches else [each.length for each in self.segments]
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self.input_ids.device)
        longest = max(lengths)
        params = PackedSeqParams(
            qkv_format="thd", cu_seqlens_q=bounds, cu_seqlens_kv=bounds, max_seqlen_q=longest, max_seqlen_kv=longest
        )
        params.pack = self
        return params


def build_pack(samples: Sequence[Sample], trees: list[Tree], share: bool, multiple: int, device: torch.device) -> Pack:
    """Lays trees out as a pack on `device`.

    It is padded to a positive multiple of `multiple` with one more sequence, from which nothing is predicted.
    """
    ids: list[int] = []
    depths: list[int] = []
    copies: list[int] = []
    positions: list[int] = []
    labels: list[int] = []
    segments: list[Segment] = []
    route_spans = []

    def add(sample: Sample, start: int, end: int, after: tuple[int, ...], sharing: int = 1) -> tuple[int, ...]:
        """Lays out a stretch that `sharing` samples have, and returns what its continuation comes after."""
        if start == end:
            return after
        ids.extend((sample.prompt_ids + sample.completion.ids)[start:end])
        depths.extend(range(start, end))
        copies.extend([sharing] * (end - start))
        segments.append(Segment(end - start, after))
        if sample.completion.routes is not None:
            route_spans.append(RouteSpan(sample.completion.routes, start, end))
        return (*after, len(segments) - 1)

    common = _common_tokens(samples, trees) if share else 0
    root = add(samples[trees[0][0]], 0, common, (), sum(map(len, trees))) if common else ()
    for tree in trees:
        first = samples[tree[0]]
        prompt = len(first.prompt_ids)
        prompt_end = len(ids) + len(first.prompt_ids) - common
        trunk = add(first, common, prompt if len(tree) > 1 else len(first) - 1, root, len(tree))
        for sample in (samples[index] for index in tree):
            start = len(ids) if len(tree) > 1 else prompt_end
            if len(tree) > 1:
                add(sample, prompt, len(sample) - 1, trunk)
            positions += [start + i - 1 if i else prompt_end - 1 for i in sample.completion.sampled]
            labels += sample.completion.labels
    real_tokens = len(ids)
    if padding := -real_tokens % multiple if trees else multiple:
        ids += [0] * padding
        depths += range(padding)
        copies += [0] * padding
        segments.append(Segment(padding))

    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    indices = [index for tree in trees for index in tree]
    return Pack(
        indices=indices,
        samples=[samples[index] for index in indices],
        segments=segments,
        real_tokens=real_tokens,
        input_ids=tensor(ids)[None],
        depths=tensor(depths),
        copies=tensor(copies),
        positions=tensor(positions),
        labels=tensor(labels),
        route_spans=route_spans,
    )
