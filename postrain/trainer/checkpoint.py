"""The tensors of a checkpoint, keyed by global names.

Each rank writes what it owns as a safetensors file that notes where its experts start. torch.distributed.checkpoint
reads those at any layout, and unpickles nothing.
"""

import zlib
from collections.abc import Mapping
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import parallel_state
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from postrain.errors import PostrainError
from postrain.store.checkpoints import SavedPart, file_checksum, read_digests, shard_metadata
from postrain.support.files import flush
from postrain.trainer.lora import Lora
from postrain.trainer.optimizer import Optimizer

# For each key: the local tensor, and the global number of its first expert if it is split by expert.
State = dict[str, tuple[Tensor, int | None]]


def local_state(lora: Lora, optimizer: Optimizer | None) -> State:
    """Returns this rank's tensors, uncopied, keyed as `adapter/NAME`, `exp_avg/NAME` and `exp_avg_sq/NAME`.

    Each is `[local experts, rows, columns]`, or `[1, rows, columns]` for a factor that is not split by expert.
    """
    kinds: dict[str, Mapping[str, Tensor]] = {"adapter": lora.parameters, **(optimizer.moments if optimizer else {})}
    return {
        f"{kind}/{name}": (tensor.detach(), lora.ranks.experts.start if lora.factors[name].per_expert else None)
        for kind, tensors in kinds.items()
        for name, tensor in tensors.items()
    }


def _distributed(state: State, device_type: str) -> dict[str, Tensor]:
    """Wraps the per-expert tensors as `DTensor`s, which tells the reader which experts this rank wants."""
    mesh = DeviceMesh.from_group(parallel_state.get_expert_model_parallel_group(), device_type)
    return {
        key: tensor if offset is None else DTensor.from_local(tensor, mesh, [Shard(0)])
        for key, (tensor, offset) in state.items()
    }


def _digests(tensor: Tensor) -> list[int]:
    """Returns a CRC for each expert's matrix."""
    return [zlib.crc32(matrix) for matrix in tensor.cpu().numpy()]


def snapshot(lora: Lora, optimizer: Optimizer) -> State:
    """Copies to host memory what this rank owns, so that training can go on while it is written."""
    return {
        key: (tensor.to("cpu", copy=True), offset)
        for key, (tensor, offset) in local_state(lora, optimizer).items()
        if lora.ranks.owns(per_expert=offset is not None)
    }


def write(folder: Path, state: State) -> SavedPart:
    """Writes a snapshot as this rank's file, and returns the checksums for the manifest."""
    if not state:
        return SavedPart({}, {})
    path = folder / f"shard-{dist.get_rank() + 1:05d}-model-00001-of-00001.safetensors"
    metadata = shard_metadata({key: offset or 0 for key, (_, offset) in state.items()})
    save_file({key: tensor for key, (tensor, _) in state.items()}, path, metadata)
    flush(path)
    digests = {key: dict(enumerate(_digests(tensor), offset or 0)) for key, (tensor, offset) in state.items()}
    return SavedPart({path.name: file_checksum(path)}, digests)


def load(folder: Path, lora: Lora, optimizer: Optimizer | None) -> None:
    """Loads a checkpoint in place, and checks every expert against the digest that was saved under its number.

    Without an optimizer it loads the adapter alone, and leaves the targets that the checkpoint lacks as they are.
    """
    state = local_state(lora, optimizer)
    recorded = read_digests(folder)
    if optimizer is None:
        targets = {f"adapter/{name}": factor.projection.target for name, factor in lora.spec.factors.items()}
        saved = {targets[key] for key in targets.keys() & recorded.keys()}
        state = {key: value for key, value in state.items() if targets[key] in saved}
    dcp.load(_distributed(state, lora.ranks.device.type), storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    for key, (tensor, offset) in state.items():
        for expert, digest in enumerate(_digests(tensor), offset or 0):
            if digest != recorded[key][expert]:
                what = key if offset is None else f"expert {expert} of {key}"
                actual = f" It holds expert {recorded[key].index(digest)}." if digest in recorded[key] else ""
                raise PostrainError(
                    f"{folder}: on trainer rank {dist.get_rank()}, {what} is not what was saved.{actual}"
                )
