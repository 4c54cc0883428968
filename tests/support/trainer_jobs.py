"""What tests do inside a trainer rank. See `on_trainers`."""

import logging
import os
import weakref
from itertools import batched

import megatron.core.models.gpt.experimental_attention_variant_module_specs  # noqa: F401
import torch
import torch.distributed as dist
from transformers import GlmMoeDsaConfig, GraniteMoeConfig, Qwen3MoeConfig  # noqa: F401  (imported once, before forks)

from postrain.adapter.spec import Shard
from postrain.algo.recipe import Recipe
from postrain.config import changed
from postrain.errors import PostrainError
from postrain.export.command import export
from postrain.store.checkpoints import Manifest, Progress, SaveRequest, read_manifest
from postrain.trainer import attention, head
from postrain.trainer.model import frozen_weights
from postrain.trainer.trainer import Trainer

build = Trainer


def _from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _whole(trainer, value_of):
    lora = trainer.lora
    own = lora.shard(lora.spec.layers)
    values = Shard({name: value_of(lora.parameters[name]).detach() for name in own.tensors}, own.expert_offset)
    return lora.spec.assemble(_from_all_ranks(values.on_host(torch.float32)))


def _groups(trainer, samples):
    return list(batched(samples, trainer.config.rollout.group_size))


def set_adapter(trainer, adapter):
    trainer.lora.fill(lambda f, mine: adapter[f.name][mine.start : mine.stop] if f.per_expert else adapter[f.name])


def gradients_by_segment(trainer, *args):
    """With the attention that GPUs use."""
    attention.cpu_ops.attention = attention.attention_by_segment
    return gradients_under(trainer, *args)


def state(trainer):
    names = {id(parameter): name for name, parameter in trainer.lora.parameters.items()}
    return {
        "adapter": _whole(trainer, lambda parameter: parameter),
        "moment": _whole(trainer, lambda parameter: trainer.optimizer.moments["exp_avg_sq"][names[id(parameter)]]),
        "local": {name: parameter.detach().cpu().clone() for name, parameter in trainer.lora.parameters.items()},
        "experts": trainer.ranks.experts,
    }


def logits(trainer, samples):
    found = {}

    def keep(pack, hidden):
        if pack.indices:
            parts = (
                trainer.policy.head.logits(hidden).cpu().split([len(samples[i].completion.ids) for i in pack.indices])
            )
            found.update(zip(pack.indices, parts, strict=True))

    trainer.policy.run(trainer.policy.my_packs(samples), keep, backward=False)
    merged = {index: value for part in _from_all_ranks(found) for index, value in part.items()}
    return [merged[index] for index in range(len(samples))]


def one_step(trainer, adapter, samples):
    set_adapter(trainer, adapter)
    result = {"logits": logits(trainer, samples), "logprobs": trainer.score(samples)}
    result["metrics"] = trainer.compute_gradients(samples)
    result["gradients"] = _whole(trainer, lambda parameter: parameter.grad)
    trainer.optimizer.step(result["metrics"]["grad_norm"], trainer.config.optim, Recipe.at(trainer.config, 1))
    return result | state(trainer)


def train(trainer, batches, options):
    return _train(trainer, batches, **options)


def _train(trainer, batches, adapter=None, warm_start=None, resume=None, save=None, save_after=0):
    if adapter:
        set_adapter(trainer, adapter)
    if warm_start:
        trainer.warm_start(warm_start)
    if resume:
        trainer.load_checkpoint(resume, read_manifest(resume).progress.optimizer_steps)
    start = state(trainer)
    for step in range(len(batches) + 1):
        if save and step == save_after:
            manifest = Manifest(Progress(0, step, step), "", trainer.lora.spec.settings())
            trainer.begin_save(SaveRequest(save, manifest, save.parent))  # the next step trains while it is written
        if step < len(batches):
            trainer.train_step(_groups(trainer, batches[step]), step + 1)
    trainer.finish_save(wait=True)
    dist.barrier()
    return state(trainer) | {"start": start}


def train_once(trainer, adapter, samples):
    set_adapter(trainer, adapter)
    return {
        "kl": trainer.kl_to_reference(samples),
        "metrics": trainer.train_step(_groups(trainer, samples), 1),
    } | state(trainer)


def resume_with_the_first_block_everywhere(trainer, folder):
    """Loads as a framework does whose shard files have no expert coordinate."""
    from postrain.trainer import checkpoint

    checkpoint._distributed = lambda state, _device: {key: tensor for key, (tensor, _) in state.items()}

    def load_first_block(tensors, storage_reader):
        sizes = storage_reader.read_metadata().state_dict_metadata
        whole = {key: torch.empty(sizes[key].size) for key in tensors}
        real_load(whole, storage_reader=storage_reader)
        for key, tensor in tensors.items():
            tensor.copy_(whole[key][: len(tensor)])

    real_load = checkpoint.dcp.load
    checkpoint.dcp.load = load_first_block
    trainer.load_checkpoint(folder, 0)


def gradients_under(trainer, adapter, samples, changes):
    """The gradients and metrics under each change to the config."""
    config = trainer.config
    results = []
    for change in changes:
        trainer.reset(changed(config, change))
        set_adapter(trainer, adapter)
        metrics = trainer.compute_gradients(samples)
        results.append((_whole(trainer, lambda parameter: parameter.grad), metrics))
    return results


def gradients_with_frozen(trainer, adapter, cases):
    """The gradients and metrics for each case: changes to the config, frozen adapters by role, and samples."""
    config = trainer.config
    results = []
    for change, frozen, samples in cases:
        trainer.reset(changed(config, change))
        set_adapter(trainer, adapter)
        for role, each in frozen.items():
            trainer.load_frozen(role, each)
        metrics = trainer.compute_gradients(samples)
        results.append((_whole(trainer, lambda parameter: parameter.grad), metrics))
    return results


def metrics(trainer, adapter, samples):
    set_adapter(trainer, adapter)
    return trainer.compute_gradients(samples)


def kept_inputs_and_logits(trainer, adapter, samples):
    """Which inputs of the routed experts outlive the forward pass, and for how many tokens logits are computed."""
    inputs = []
    kept = []
    rows = []
    for frozen in frozen_weights(trainer.model):
        if frozen.projections[0].experts:
            frozen.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    trainer.model.register_forward_hook(lambda *_: kept.extend(each() is not None for each in inputs))
    head_logits = head.head_logits
    head.head_logits = lambda hidden, weight: rows.append(len(hidden)) or head_logits(hidden, weight)
    metrics(trainer, adapter, samples)
    return kept, sum(rows)


def chosen_experts(trainer):
    router = trainer.model.decoder.layers[-1].mlp.router
    router.router_replay = None
    _, chosen = router(torch.zeros(1, 1, router.weight.shape[1], dtype=trainer.dtype))[:2]
    return chosen[0].nonzero()[:, 0].tolist()


class _Columnwise(torch.Tensor):
    """Keeps its bytes in attributes, as Transformer Engine's tensors do."""

    @classmethod
    def __torch_dispatch__(cls, *args):
        raise NotImplementedError


def audits(trainer, samples):
    """After a step, and then with each kind of second copy of the experts."""
    from postrain.nvfp4.codec import quantize
    from postrain.nvfp4.ops import dequantize
    from postrain.trainer.model import frozen_weights

    def columnwise(weight):
        wrapper = torch.Tensor._make_wrapper_subclass(_Columnwise, weight.shape)
        wrapper._columnwise_data = quantize(dequantize(weight, torch.float32).mT.contiguous()).codes
        return wrapper

    plants = {
        "none": lambda weight: None,
        "scratch": lambda weight: torch.full(weight.shape, 3.0),
        "noise": lambda weight: torch.randint(256, weight.codes.shape, dtype=torch.uint8),
        "bfloat16": lambda weight: dequantize(weight, torch.bfloat16),
        "transposed": lambda weight: dequantize(weight, torch.float32).mT.contiguous(),
        "each expert": lambda weight: [matrix.clone() for matrix in dequantize(weight, torch.float32)],
        "columnwise": columnwise,
    }
    trainer.train_step(_groups(trainer, samples), 1)
    results = {}
    for name, plant in plants.items():
        trainer.kept = [plant(frozen.weight) for frozen in frozen_weights(trainer.model) if frozen.format.quantized]
        results[name] = trainer.audit()
    return results


def build_on_the_meta_device(config, folder):
    """The tensors that are skipped, and for each rank its base's bytes, its adapter's and the names it would read."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from postrain.adapter.spec import AdapterSpec
    from postrain.models.layout import Layout
    from postrain.models.weights import BaseWeights
    from postrain.trainer.layers import Context
    from postrain.trainer.lora import Lora
    from postrain.trainer.model import build_model, frozen_weights, plain_weights
    from postrain.trainer.ranks import divide

    base = BaseWeights(folder)
    results = []
    for rank in range(config.trainer.workers):
        dist.init_process_group("fake", rank=rank, world_size=config.trainer.workers, store=FakeStore())
        ranks = divide(base.architecture, Layout.of(config.trainer), torch.device("meta"))
        lora = Lora(AdapterSpec(base.architecture, config.lora), ranks)
        model = build_model(base.architecture, config, Context(ranks, lora, torch.bfloat16, base.weight_format))
        names = [p.weight_name(e) for frozen in frozen_weights(model) for e in frozen.experts for p, _ in frozen.runs]
        filled = set()
        for name, rows, target in plain_weights(model, base.architecture, ranks):
            assert torch.empty(base.shapes[name], device="meta")[rows].shape == target.shape, name
            names.append(name)
            filled.add(id(target))
        assert filled >= set(map(id, model.parameters()))
        sizes = [
            sum(t.nbytes for t in part) for part in ([*model.parameters(), *model.buffers()], lora.parameters.values())
        ]
        results.append((*sizes, names))
        dist.destroy_process_group()
    return base.skipped, results


def sparse_hooks_reached(trainer, samples):
    """Which fused kernels Megatron asks for, and the error when they decline, as they do without a GPU."""
    from megatron.core.transformer.experimental_attention_variant import dsa_kernels

    from postrain.trainer import kernels

    kernels.use_sparse_kernels(trainer.model.config)
    reached = []
    real = {name: getattr(dsa_kernels, name) for name in dir(dsa_kernels) if name.startswith("run_fused")}
    for name in real:
        setattr(dsa_kernels, name, lambda *_, name=name, **__: reached.append(name))
    trainer.compute_gradients(samples)
    vars(dsa_kernels).update(real)
    try:
        trainer.compute_gradients(samples)
    except PostrainError as error:
        return reached, str(error)
    return reached, None


def step_on_sparse_kernels(trainer, adapter, samples):
    """A step on the fused path, with PyTorch in place of tilelang's kernels, and the kernels' calls in one pass."""
    from megatron.core.transformer.experimental_attention_variant.ops import indexer, sparse_mla, tilelang_dsa

    from postrain.trainer import kernels
    from tests.support import sparse_kernels

    kernels.use_sparse_kernels(trainer.model.config)
    launched = sparse_kernels.install(sparse_mla)
    pairs = sparse_kernels.install_indexer(indexer)
    tilelang_dsa._all_bfloat16 = lambda *_: True
    result = one_step(trainer, adapter, samples)
    launched.clear()
    pairs.clear()
    trainer.compute_gradients(samples)
    return result | {"launched": launched, "indexer_pairs": pairs}


def save_and_score(trainer, adapter, folder, fingerprint, samples):
    set_adapter(trainer, adapter)
    manifest = Manifest(Progress(0, 1, 1), fingerprint, trainer.lora.spec.settings())
    trainer.begin_save(SaveRequest(folder, manifest, folder.parent))
    trainer.finish_save(wait=True)
    return trainer.score(samples)


def export_measured(run, destination):
    """The names of what the export has changed in this process, which has a process group of its own."""

    def process_state():
        return {
            **{f"torch.cuda.{name}": value for name, value in vars(torch.cuda).items() if callable(value)},
            "dynamo": torch._dynamo.config.disable,
            "process group": dist.group.WORLD,
            "logging": logging.getLogger("megatron").level,
            "interface": os.environ.get("GLOO_SOCKET_IFNAME"),
            "random state": torch.get_rng_state().tolist(),
        }

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    before = process_state()
    export(run, destination, "nvfp4")
    return [name for name, value in process_state().items() if value != before[name]]


def warm_start_after_another_job(trainer, earlier, starts, samples):
    """For each start, the state before and after a step, on a trainer that has trained the adapter `earlier`."""
    results = []
    for folder in starts:
        train_once(trainer, earlier, samples)
        trainer.reset(trainer.config)
        results.append(_train(trainer, [samples], warm_start=folder))
    return results


def save_onto_a_file(trainer, folder):
    trainer.begin_save(SaveRequest(folder / "step_000001", Manifest(Progress(0), "", {}), folder))
    trainer.finish_save(wait=True)
