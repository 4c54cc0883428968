"""Builds this rank's part of Megatron's GPT model, and fills it from a checkpoint."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from postrain.compat.megatron import skip_needless_sorting
from postrain.config import Config
from postrain.models.architecture import EMBEDDING, FINAL_NORM, HEAD, Architecture
from postrain.models.kernels import shares_prompts, uses_fused_kernels, uses_sparse_kernels
from postrain.models.weights import BaseWeights
from postrain.nvfp4.checkpoint import ALL
from postrain.nvfp4.codec import Weight
from postrain.nvfp4.marlin import EngineWeight
from postrain.support.progress import LOADING
from postrain.trainer import kernels
from postrain.trainer.attention import BranchPositions
from postrain.trainer.attention_specs import attention_spec
from postrain.trainer.layer_spec import layer_spec
from postrain.trainer.layers import Context, FrozenProjections
from postrain.trainer.megatron_config import transformer_config
from postrain.trainer.ranks import Ranks
from postrain.trainer.remade import RemadeDispatch

# Where a layer keeps each plain tensor outside attention, by the end of its Hugging Face name.
_IN_LAYER = {
    ".input_layernorm.weight": "input_layernorm.weight",
    ".post_attention_layernorm.weight": "pre_mlp_layernorm.weight",
    ".e_score_correction_bias": "mlp.router.expert_bias",  # float32: in bfloat16 most tokens would change experts
    ".shared_expert_gate.weight": "mlp.shared_experts.gate_weight",
}


def build_model(architecture: Architecture, run: Config, context: Context) -> Any:
    """Returns this rank's part of the model, with its weights allocated but not read."""
    ranks = context.ranks
    config = run.trainer
    gpu = ranks.device.type == "cuda"
    norm, attention = kernels.norm_and_attention(uses_fused_kernels(run, gpu), shares_prompts(run, architecture))
    layers = [layer_spec(architecture, context, layer, norm, attention) for layer in ranks.layers]
    settings = transformer_config(architecture, config, context.dtype, gpu)
    if uses_sparse_kernels(run, architecture, gpu):
        kernels.use_sparse_kernels(settings)
    with ranks.device:
        model = GPTModel(
            settings,
            TransformerBlockSubmodules(layer_specs=layers, layer_norm=norm),
            vocab_size=-(-architecture.vocab // config.tp) * config.tp,
            max_sequence_length=architecture.max_positions,
            pre_process=ranks.first_stage,
            post_process=ranks.last_stage,
            position_embedding_type="rope",
            rotary_percent=attention_spec(architecture.attention).rotary_percent(),
            rotary_base=architecture.rope_theta,
            # The weights are frozen, so a last stage can simply read its own copy.
            share_embeddings_and_output_weights=architecture.tied_embeddings and config.pp == 1,
        )
    if ranks.last_stage and not architecture.tied_embeddings and context.formats(HEAD).quantized:
        model.output_layer = FrozenProjections(context, [architecture.head], "rows")
    if ranks.first_stage:
        # Recomputation skips the backward pass of a layer whose input needs no gradient, adapter and all.
        model.embedding.register_forward_hook(
            lambda _module, _inputs, out: (out * architecture.embedding_scale).requires_grad_(torch.is_grad_enabled())
        )
    for number, layer in zip(ranks.layers, model.decoder.layers, strict=True):
        BranchPositions(layer)
        if number in architecture.experts.layers and config.ep == 1:
            skip_needless_sorting(layer.mlp.token_dispatcher)
            if not gpu:
                RemadeDispatch(layer.mlp)
    return model.requires_grad_(False)


def plain_weights(model: Any, architecture: Architecture, ranks: Ranks) -> Iterator[tuple[str, list[slice], Tensor]]:
    """Yields each weight that Megatron's own modules hold: its name, this rank's rows, and the tensor to fill."""
    vocab = [ranks.split(architecture.vocab)]
    if ranks.first_stage:
        yield EMBEDDING, vocab, model.embedding.word_embeddings.weight
    if ranks.last_stage:
        yield FINAL_NORM, [ALL], model.decoder.final_layernorm.weight
        if not (model.share_embeddings_and_output_weights or isinstance(model.output_layer, FrozenProjections)):
            yield EMBEDDING if architecture.tied_embeddings else HEAD, vocab, model.output_layer.weight
    places = _IN_LAYER | {f".{architecture.experts.router}.weight": "mlp.router.weight"}
    attention = attention_spec(architecture.attention)
    in_attention = attention.parameter_paths()
    for number, layer in zip(ranks.layers, model.decoder.layers, strict=True):
        parent = architecture.attention_name(number)
        paths = places | {f"{parent}.{name}": f"self_attention.{path}" for name, path in in_attention.items()}
        for name, shape in architecture.layer_plain_tensors(number).items():
            (path,) = (path for suffix, path in paths.items() if name.endswith(suffix))
            rows = ranks.split_each(attention.split_sections(path, shape[0])) or [ALL]
            yield name, rows, reduce(getattr, path.split("."), layer)


def head_weight(model: Any) -> Weight:
    """Returns this rank's rows of the language-model head, as `[rows, hidden]`."""
    head = model.embedding.word_embeddings if model.share_embeddings_and_output_weights else model.output_layer
    if isinstance(head, FrozenProjections):
        return head.format.from_tensors(*(stack[0] for stack in head.buffers()))
    return head.weight


def frozen_weights(model: Any) -> list[FrozenProjections]:
    return [module for module in model.modules() if isinstance(module, FrozenProjections)]


def base_tensors(model: Any) -> list[Tensor]:
    return [*model.parameters(), *(buffer for frozen in frozen_weights(model) for buffer in frozen.buffers())]


def base_weights(model: Any) -> dict[str, EngineWeight]:
    """Returns the base weights by name as this rank holds them, for the memory audit."""
    projections = {frozen.projections[0].name: frozen.weight for frozen in frozen_weights(model)}
    return dict(model.named_parameters()) | projections


@torch.no_grad()
def load_weights(model: Any, base: BaseWeights, ranks: Ranks) -> None:
    """Copies this rank's part of every base weight into the model, and raises if any parameter is left unfilled."""
    unfilled = {id(parameter): name for name, parameter in model.named_parameters()}
    for name, rows, target in plain_weights(model, base.architecture, ranks):
        parts = [base.read_plain(name, run) for run in rows]
        values = parts[0] if len(parts) == 1 else torch.cat(parts)
        target[: len(values)] = values
        target[len(values) :] = 0  # the vocabulary's padding
        unfilled.pop(id(target), None)
    if unfilled:
        raise RuntimeError(f"No checkpoint tensor fills {sorted(unfilled.values())}.")
    for frozen in LOADING.over(frozen_weights(model)):
        if not frozen.uses_sampler_weight:
            frozen.load(base)
