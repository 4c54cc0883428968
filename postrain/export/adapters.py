"""Adapter files for vLLM and for PEFT, which disagree on how experts are stored."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from postrain.adapter.peft import CONFIG_FILE, WEIGHTS_FILE, factor_tensors, fused_module, peft_config, tensor_key
from postrain.store.stored_adapter import StoredAdapter
from postrain.support.files import write_json
from postrain.support.tensor_files import write_tensors


def write_for_vllm(folder: Path, adapter: StoredAdapter, base_model: str, multipliers: Mapping[str, Tensor]) -> None:
    """`multipliers` make the adapter fit a base whose experts have the scales of `sibling_scales.read_for_engine`."""

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, factor in adapter.spec.factors.items():
            value = adapter.read(name)
            yield from factor_tensors(adapter.spec, factor, (value * multipliers.get(name, 1)).to(value.dtype))

    write_tensors(folder / WEIGHTS_FILE, tensors)
    write_json(folder / CONFIG_FILE, peft_config(adapter.spec, base_model))


def _fused(adapter: StoredAdapter) -> Iterator[tuple[str, Tensor]]:
    """Yields the adapter's tensors as PEFT names and shapes them.

    transformers holds all experts' gate and up matrices in one parameter. Their two adapters become one of twice
    the rank, in which each half of B is zero for the other's half of A.
    """
    spelled = adapter.spec.architecture.naming.modules.theirs
    for siblings in adapter.spec.architecture.siblings():
        adapted = [(projection, pair) for projection in siblings if (pair := adapter.factors(projection))]
        if adapted and siblings[0].experts:
            a = torch.cat([a for _, (a, _) in adapted], 1)
            b = torch.stack([torch.block_diag(*each) for each in zip(*(b for _, (_, b) in adapted), strict=True)])
            module = spelled(fused_module(siblings[0]))
            yield tensor_key(module, "A"), a.flatten(0, 1)
            yield tensor_key(module, "B"), b.permute(1, 2, 0).flatten(1)
        else:
            for projection, pair in adapted:
                module = spelled(projection.name)
                yield from ((tensor_key(module, side), value[0]) for side, value in zip("AB", pair, strict=True))


def write_for_peft(folder: Path, adapter: StoredAdapter, base_model: str) -> None:
    spec = adapter.spec
    dense = {factor.projection.name for factor in spec.factors.values() if not factor.projection.experts}
    targets = sorted(map(spec.architecture.naming.modules.theirs, dense))
    config = peft_config(spec, base_model) | {"target_modules": targets}
    if "experts" in spec.targets:
        gate_up = r"experts\.gate_up_proj"
        config |= {
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
            "rank_pattern": {gate_up: 2 * spec.rank},
            "alpha_pattern": {gate_up: 2 * config["lora_alpha"]},
        }
    write_tensors(folder / WEIGHTS_FILE, lambda: _fused(adapter))
    write_json(folder / CONFIG_FILE, config)
