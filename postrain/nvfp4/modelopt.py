"""Writes ModelOpt's form of an NVFP4 checkpoint."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from postrain.nvfp4.codec import BLOCK, Weight
from postrain.nvfp4.formats import format_of
from postrain.nvfp4.weight_files import INDEX_FILE
from postrain.support.files import write_json
from postrain.support.tensor_files import write_tensors

SHARD_BYTES = 1 << 30


def stored_tensors(name: str, weight: Weight) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors of a weight under the names that ModelOpt writes and vLLM loads."""
    weight_format = format_of(weight)
    for suffix, tensor in zip(weight_format.suffixes, weight_format.tensors(weight), strict=True):
        yield name + suffix, tensor


def quantization_config(unquantized_modules: list[str]) -> dict[str, Any]:
    """Returns config.json's `quantization_config` for 4-bit weights with unquantized activations and KV cache."""
    return {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": BLOCK, "ignore": unquantized_modules}


def write_weights(folder: Path, weights: Iterable[tuple[str, Weight]], shard_bytes: int = SHARD_BYTES) -> None:
    """Writes shards and their index, holding one shard in memory at a time."""
    weight_map: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(_shards(weights, shard_bytes), 1):
        file = f"model-{number:05d}.safetensors"
        write_tensors(folder / file, partial(sorted, shard.items(), key=lambda pair: -pair[1].itemsize))
        weight_map.update(dict.fromkeys(shard, file))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _shards(weights: Iterable[tuple[str, Weight]], shard_bytes: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, weight in weights:
        for key, tensor in stored_tensors(name, weight):
            shard[key] = tensor.clone()  # a view would keep all of its source in memory
            size += tensor.nbytes
        if size >= shard_bytes:
            yield shard
            shard = {}
            size = 0
    if shard:
        yield shard
