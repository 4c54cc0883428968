"""Writes ModelOpt's form of an NVFP4 checkpoint."""

import re
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from postrain.nvfp4.codec import BLOCK, Weight
from postrain.nvfp4.formats import FORMATS, FP8, NVFP4, PLAIN, WeightFormat, format_of
from postrain.nvfp4.weight_files import INDEX_FILE
from postrain.support.files import flush, write_json
from postrain.support.tensor_files import Streamed, write_tensors

SHARD_BYTES = 1 << 30
NVFP4_ALGO = "W4A16_NVFP4"
FP8_ALGO = "FP8_PER_CHANNEL_PER_TOKEN"  # with a scale for each row, siblings are fused without being quantized again

_Shard = dict[str, Tensor | Streamed]


def stored_tensors(name: str, weight: Weight) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors of a weight under the names that ModelOpt writes and vLLM loads."""
    weight_format = format_of(weight)
    for suffix, tensor in zip(weight_format.suffixes, weight_format.tensors(weight), strict=True):
        yield name + suffix, tensor


def _modules(weight_names: Iterable[str]) -> list[str]:
    """Returns the modules that hold these weights, as vLLM names them: a layer's experts are one."""
    modules = {re.sub(r"(\.experts)\.\d+\..*", r"\1", name.removesuffix(".weight")) for name in weight_names}
    # For Qwen3's dense layers, vLLM does not know which two modules make up the fused one.
    fused = {name.replace(".gate_proj", ".gate_up_proj") for name in modules}
    # vLLM looks up MiniMax's experts under another name than it loads them by.
    renamed = {name.replace(".block_sparse_moe.experts", ".mlp.experts") for name in modules}
    return sorted(modules | fused | renamed)


def quantization_config(formats: Mapping[str, WeightFormat[Any]]) -> dict[str, Any]:
    """Returns config.json's `quantization_config` for matrices in these formats, by their weights' names.

    It needs no calibrated scales for activations or the KV cache. A tied head, which is not among them, is plain.
    """
    modules = {each: _modules(name for name in formats if formats[name] is each) for each in FORMATS}
    has_head = any(name.endswith("lm_head.weight") for name in formats)
    ignored = sorted(modules[PLAIN] + ([] if has_head else ["lm_head"]))
    config = {"quant_method": "modelopt", "quant_algo": NVFP4_ALGO, "group_size": BLOCK, "ignore": ignored}
    if not modules[FP8]:
        return config
    layers = {name: {"quant_algo": NVFP4_ALGO} for name in modules[NVFP4]}
    layers |= {name: {"quant_algo": FP8_ALGO} for name in modules[FP8]}
    # vLLM ignores every module whose name contains an entry, and `mlp.gate` is a part of `mlp.gate_up_proj`.
    plain_experts = [name for name in ignored if name.endswith(".experts")]
    return config | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "ignore": plain_experts}


def write_weights(
    folder: Path, weights: Iterable[tuple[str, Weight | Streamed]], shard_bytes: int = SHARD_BYTES
) -> None:
    """Writes shards and their index. Two shards are in memory at most: one is written while the next is made."""
    weight_map: dict[str, str] = {}
    total = 0
    writing: Future[None] | None = None
    with ThreadPoolExecutor(1) as writer:
        for number, shard in enumerate(_shards(weights, shard_bytes), 1):
            path = folder / f"model-{number:05d}.safetensors"
            weight_map.update(dict.fromkeys(shard, path.name))
            total += sum(tensor.nbytes for tensor in shard.values())
            if any(isinstance(tensor, Streamed) for tensor in shard.values()):
                _write_shard(path, shard)  # in the thread that makes all other weights too
            if writing:
                writing.result()
            writing = writer.submit(_finish_shard, path, shard)
    if writing:
        writing.result()
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_shard(path: Path, shard: _Shard) -> None:
    """Writes a shard, and empties it."""
    write_tensors(path, partial(sorted, shard.items(), key=lambda pair: -pair[1].dtype.itemsize))
    shard.clear()


def _finish_shard(path: Path, shard: _Shard) -> None:
    if shard:
        _write_shard(path, shard)
    flush(path)


def _own_tensors(name: str, weight: Weight) -> _Shard:
    """Returns a weight's tensors. A view is copied, as it would keep all of its source in memory."""
    return {
        key: tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
        for key, tensor in stored_tensors(name, weight)
    }


def _shards(weights: Iterable[tuple[str, Weight | Streamed]], shard_bytes: int) -> Iterator[_Shard]:
    shard: _Shard = {}
    size = 0
    for name, weight in weights:
        tensors: _Shard = {name: weight} if isinstance(weight, Streamed) else _own_tensors(name, weight)
        shard |= tensors
        size += sum(tensor.nbytes for tensor in tensors.values())
        if size >= shard_bytes:
            yield shard
            shard = {}
            size = 0
    if shard:
        yield shard
