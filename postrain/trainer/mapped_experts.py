"""Gives the trainer's layers the sampler's packed experts, once they have proved to be the checkpoint's."""

import gc
import weakref
from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from postrain.errors import PostrainError
from postrain.memory.ipc import ExpertHandles
from postrain.models.weights import BaseWeights
from postrain.nvfp4.codec import Packed
from postrain.nvfp4.formats import NVFP4
from postrain.nvfp4.marlin import MarlinPacked
from postrain.trainer.expert_check import Originals, first_wrong_expert
from postrain.trainer.layers import FrozenProjections
from postrain.trainer.model import frozen_weights


def _mapping_layers(model: Any) -> list[FrozenProjections]:
    return [frozen for frozen in frozen_weights(model) if frozen.uses_sampler_weight]


def mapped_tensors(model: Any) -> dict[str, Sequence[Tensor]]:
    """Returns the tensors that should lie in the sampler's memory, by the name of their stack."""
    weights = {frozen.projections[0].name: frozen.mapped for frozen in _mapping_layers(model)}
    return {
        name: NVFP4.tensors(weight)
        if isinstance(weight, Packed)
        else (weight.words, weight.scales, weight.global_scale)
        for name, weight in weights.items()
        if weight
    }


def map_experts(model: Any, base: BaseWeights, handles: ExpertHandles) -> None:
    """Maps this rank's experts from the sampler's tensors, and compares every value with the checkpoint's."""
    for frozen in _mapping_layers(model):
        try:
            frozen.mapped = _mapped_stack(frozen, base, handles)
        except PostrainError as error:
            raise PostrainError(
                f"The trainer cannot use the sampler's {frozen.projections[0].name}. {error} "
                "With cluster.share_base=false, each engine holds its own experts."
            ) from None


def unmap_experts(model: Any) -> None:
    """Lets go of the sampler's memory, which a mapping would keep allocated even after the sampler's death."""
    storages = [weakref.ref(each.untyped_storage()) for stack in mapped_tensors(model).values() for each in stack]
    for frozen in _mapping_layers(model):
        frozen.mapped = None
    gc.collect()  # an autograd graph refers to the weights that it used
    if any(storage() is not None for storage in storages):
        raise RuntimeError("Something in the trainer still refers to the sampler's experts.")


def _mapped_stack(frozen: FrozenProjections, base: BaseWeights, handles: ExpertHandles) -> Packed | MarlinPacked:
    needed = frozen.experts
    held = handles.experts
    if needed[0] not in held or needed[-1] not in held:
        raise PostrainError(f"It needs experts {needed[0]} to {needed[-1]}, and gets {held[0]} to {held[-1]}.")
    if (stack := handles.stacks.get(frozen.projections[0].name)) is None:
        raise PostrainError("vLLM holds no packed tensors of that name.")
    own = slice(needed.start - held.start, needed.stop - held.start)
    values, block_scales, global_scale = (handle.open()[own] for handle in stack)
    originals = cast(Originals, [frozen.read(base, expert) for expert in needed])
    weight: Packed | MarlinPacked
    if values.is_cuda:
        weight = MarlinPacked.from_vllm(values, block_scales, global_scale, originals)
    else:
        weight = Packed(values, block_scales, global_scale)
    if (index := first_wrong_expert(weight, originals)) is not None:
        raise PostrainError(f"What should be expert {needed[index]} differs from the checkpoint.")
    return weight
