"""Turns a 16-bit model into a ModelOpt NVFP4 checkpoint, one fused group of matrices at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from postrain.errors import PostrainError
from postrain.models.weights import BaseWeights
from postrain.models.writing import require_empty, write_model
from postrain.nvfp4.codec import BLOCK, Weight, global_scale_for, quantize
from postrain.support.files import staged
from postrain.support.progress import Tally, progress


def quantize_model(source: Path, destination: Path, scope: str = "experts") -> None:
    """Writes an NVFP4 copy of the 16-bit model in `source` to the new folder `destination`.

    `scope` is `experts` for the routed experts, or `all` for attention, dense and shared MLPs too.
    """
    require_empty(destination)
    base = BaseWeights(source)
    if base.quantized:
        raise PostrainError(f"{source} is already NVFP4. Name the 16-bit model that it was made from.")
    wanted = {
        f"{module}.weight"
        for projection in base.architecture.projections()
        if projection.quantization == "allowed" and (projection.experts or scope == "all")
        for module in projection.modules()
    }
    groups = [group for group in base.architecture.fused_groups() if group[0] in wanted]
    for name, *_ in groups:
        if base.shapes[name][1] % BLOCK:
            raise PostrainError(f"{name} has {base.shapes[name][1]} inputs; NVFP4 needs a multiple of {BLOCK}.")
    plain = sorted(base.shapes.keys() - {name for group in groups for name in group})
    tally = Tally()
    with staged(destination) as draft, progress("Quantizing to NVFP4", tally):
        write_model(base, draft, _convert(base, plain, tally.over(groups)))


def _convert(base: BaseWeights, plain: list[str], groups: Iterable[list[str]]) -> Iterator[tuple[str, Weight]]:
    yield from ((name, base.read(name)) for name in plain)
    for group in groups:
        weights = [base.read_plain(name) for name in group]
        global_scale = global_scale_for(*weights)
        if not global_scale.isfinite():
            raise PostrainError(f"{base.folder}: {' or '.join(group)} holds NaN or infinity.")
        yield from ((name, quantize(weight, global_scale)) for name, weight in zip(group, weights, strict=True))
