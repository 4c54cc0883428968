"""Which format each weight will have, also for a model of which only the config has been downloaded."""

from functools import cache
from pathlib import Path
from typing import Any

from postrain.models.architecture import EMBEDDING, HEAD, Architecture
from postrain.models.weights import BaseWeights, require_usable_formats
from postrain.nvfp4.declared import declared_quantization
from postrain.nvfp4.formats import NVFP4, PLAIN, FormatLookup, WeightFormat


def expected_formats(
    folder: Path, architecture: Architecture, base: BaseWeights | None, quantize: bool
) -> FormatLookup:
    """Returns the formats that a run will load: by the headers in `base` if they are there, or else by the config.

    With `quantize`, the answer is for the quantized copy that the run makes.
    """
    if base is not None and base.quantized:
        return base.weight_format
    declared = None if base else declared_quantization(folder)
    if declared is None:
        return lambda name: NVFP4 if quantize and ".experts." in name else PLAIN
    # Ignore lists often leave these out, so they count as quantized only where the config names them.
    usually_plain = {*architecture.plain_tensors(), EMBEDDING, HEAD}
    usually_plain |= {each.weight_name() for each in architecture.projections() if each.quantization == "refused"}

    @cache
    def lookup(name: str) -> WeightFormat[Any]:
        spellings = architecture.naming.stored.all_theirs(name)
        return declared.format_of(
            [each.removesuffix(".weight") for each in spellings], named_only=name in usually_plain
        )

    require_usable_formats(folder, architecture, lookup, [HEAD, EMBEDDING], experts=1)
    return lookup
