"""Feeds vLLM the weights as postrain reads them, so that both engines get the same values from any checkpoint form."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from postrain.models.architecture import Architecture
from postrain.models.sibling_scales import read_for_engine
from postrain.models.weights import BaseWeights
from postrain.nvfp4.modelopt import stored_tensors
from postrain.support.progress import LOADING

LOAD_FORMAT = "postrain"
# Scales for quantized activations and caches, which the engine allocates but is set up not to use.
_NOT_LOADED = ("input_scale", "k_scale", "v_scale", "q_scale", "prob_scale")


def local_experts(vllm_config: Any, architecture: Architecture) -> range:
    """Returns the global numbers of the experts that this rank holds, whole or in part."""
    parallel = vllm_config.parallel_config
    count = architecture.experts.count
    if not parallel.enable_expert_parallel:
        return range(count)
    share = count // (parallel.tensor_parallel_size * parallel.data_parallel_size)
    return range(parallel.rank * share, (parallel.rank + 1) * share)


@register_model_loader(LOAD_FORMAT)
class Loader(BaseModelLoader):
    """The model loader that vLLM uses for `load_format="postrain"`. It raises if any parameter is left unfilled."""

    def download_model(self, model_config: Any) -> None:
        """The folder is local already."""

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        self.vllm_config = vllm_config
        return super().create_model(vllm_config, model_config, prefix)

    def load_weights(self, model: Any, model_config: Any) -> None:
        base = BaseWeights(Path(model_config.model), model_config.hf_config.num_hidden_layers)
        loaded = model.load_weights(_tensors(base, local_experts(self.vllm_config, base.architecture)))
        unfilled = [name for name, _ in model.named_parameters() if name not in loaded]
        if unfilled := [name for name in unfilled if not name.endswith(_NOT_LOADED)]:
            raise RuntimeError(f"No checkpoint tensor fills vLLM's {unfilled[:5]}.")
        _compute_as_the_trainer(model, base.architecture)


def _tensors(base: BaseWeights, experts: range) -> Iterator[tuple[str, Tensor]]:
    """Yields this rank's tensors as views of the mapped files. vLLM copies its slice of each."""
    served_name = base.architecture.naming.served
    for name in base.architecture.plain_tensors():
        yield from stored_tensors(served_name(name), base.read(name))
    for projection in LOADING.over(list(base.architecture.projections())):
        for expert in experts if projection.experts else [0]:
            name = served_name(projection.weight_name(expert))
            yield from stored_tensors(name, read_for_engine(base, projection, expert))


def _compute_as_the_trainer(model: Any, architecture: Architecture) -> None:
    """Sets the routers' precision and the norms' epsilons where vLLM's would differ from the trainer's."""
    norm_eps = architecture.attention.vllm_norm_eps()
    for name, module in model.named_modules():
        if isinstance(module, GateLinear) and module.out_dtype is None:
            module.set_out_dtype(torch.float32)  # rounded router logits send tokens to other experts
        for suffix, eps in norm_eps.items():
            if name.endswith(suffix):
                module.variance_epsilon = eps
