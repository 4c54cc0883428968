"""Estimates the time of a GLM-5.2 update on 8 B200s, from the work that one rank does on the simulated GPU.

python -m benchmarks.traced_update [--operators N] [OVERRIDE ...]

It traces one full pack through the first layers, and counts each later layer as the last traced one of its kind. The
counts are exact for an even load on the experts. The rates are assumptions, which docs/speed.md explains.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LAYERS = 7  # the fewest that have every kind: dense or with experts, and with or without an indexer
SAMPLES = 256
SAMPLE_TOKENS = 6000
PROMPT_TOKENS = 256

# What a GPU is assumed to do in a second, at best and at worst.
RATES = {
    "attention bytes": (4.5e12, 3e12),
    "attention FLOPs": (250e12, 167e12),
    "indexer scores": (28e9, 14e9),
    "GEMM FLOPs": (1e15, 1e15),
    "elementwise bytes": (5e12, 5e12),
    "collective bytes": (700e9, 700e9),
    "operators": (225e3, 225e3),
}
_GEMM_FLOPS_PER_BYTE = RATES["GEMM FLOPs"][0] / RATES["elementwise bytes"][0]
_FORWARD_BLOCK_HEADS = 64  # the heads that share one fetch of a key in tilelang's kernels
_BACKWARD_BLOCK_HEADS = 32

aten = torch.ops.aten
_PRODUCTS = {aten.mm, aten.bmm, aten._grouped_mm}
_ADDED_PRODUCTS = {aten.addmm, aten.addmm_, aten.baddbmm, aten.baddbmm_}
_NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view, aten.record_stream}
_LOOKUPS = {aten.index, aten.index_select, aten.gather, aten.embedding}
_FILLS = {aten.zero_, aten.fill_, aten.zeros_like, aten.ones_like, aten.new_zeros, aten.new_ones}


def _sizes(*values):
    """The bytes of each of the device's tensors among `values`. A broadcast dimension counts once."""
    return [
        each.itemsize * int(np.prod([size for size, step in zip(each.shape, each.stride(), strict=True) if step]))
        for each in tree_leaves(values)
        if isinstance(each, torch.Tensor) and each.is_cuda
    ]


def _product_flops(left, right):
    """A grouped product splits one dimension among its groups, unless both of its factors are stacks."""
    stacks = len(left) if left.ndim == right.ndim == 3 else 1
    return 2 * stacks * left.shape[-2] * left.shape[-1] * right.shape[-1]


def _operator_work(operator, args, kwargs, result):
    packet = operator.overloadpacket
    sizes = _sizes(args, kwargs, result)
    if not sizes or operator.is_view or packet in _NO_KERNEL:
        return {}
    if operator.namespace == "c10d":
        return {"collective bytes": max(sizes)}
    if packet in _PRODUCTS | _ADDED_PRODUCTS:
        flops = _product_flops(*(args[:2] if packet in _PRODUCTS else args[1:3]))
        if flops > _GEMM_FLOPS_PER_BYTE * sum(sizes):  # or memory limits it, as it does LoRA's thin products
            return {"GEMM FLOPs": flops}
    elif packet in _LOOKUPS:
        sizes = 2 * _sizes(result)
    elif packet in _FILLS:
        sizes = _sizes(result)
    elif packet is aten.copy_:
        sizes = _sizes(args)
    return {"elementwise bytes": sum(sizes)}


def _attention_work(direction, queries, indices, block_heads, key_bytes, flops):
    _, rows, heads, _ = queries.shape
    pairs = rows * indices.shape[-1]
    return {
        f"attention {direction} passes": 1,
        f"attention {direction} rows x heads x keys": pairs * heads,
        "attention bytes": pairs * -(-heads // block_heads) * key_bytes,
        "attention FLOPs": pairs * heads * flops,
    }


def _tilelang_work(name, tensors, result):
    if name == "main":
        queries, _, indices = tensors
        key = queries.shape[-1]
        value = result[0].shape[-1]
        return _attention_work("forward", queries, indices, _FORWARD_BLOCK_HEADS, 2 * key, 2 * (key + value))
    if name == "sparse_mla_bwd_kernel":  # it reads a key in bfloat16, and adds to its gradient in float32
        queries, _, output_grad, indices, *_ = tensors
        key = queries.shape[-1]
        value = output_grad.shape[-1]
        return _attention_work("backward", queries, indices, _BACKWARD_BLOCK_HEADS, 6 * key, 2 * (3 * key + 2 * value))
    if name == "tl_indexer_fwd_kernel":
        return {"indexer scores": tensors[2].numel()}
    return {"elementwise bytes": sum(_sizes(tensors, result))}


class Trace(TorchDispatchMode):
    """Counts the work of PyTorch's, Triton's and tilelang's kernels, by layer and by kernel."""

    def __init__(self, layers):
        super().__init__()
        self.layer = None
        self.work = defaultdict(Counter)
        for number, layer in enumerate(layers):
            layer.register_forward_pre_hook(lambda *_, number=number: setattr(self, "layer", number))
            layer.register_forward_hook(self._leave_layer)
        self._watch_compiled_kernels()

    def _leave_layer(self, *_):
        if not torch.is_grad_enabled():  # otherwise it was recomputed, and its backward pass follows
            self.layer = None

    def _count(self, kernel, work):
        if work:
            self.work[self.layer].update({(unit, kernel): size for unit, size in (work | {"operators": 1}).items()})

    def _watch_compiled_kernels(self):
        from triton.runtime import JITFunction

        from tests.simulated_gpu.device import tilelang_kernels

        run_tilelang = tilelang_kernels._kernel
        run_triton = JITFunction.run

        def tilelang(name, program, results, *tensors):
            before = self.work[self.layer].copy()
            result = run_tilelang(name, program, results, *tensors)
            self.work[self.layer] = before  # the stand-in's own operators are no work
            self._count(name, _tilelang_work(name, tensors, result))
            return result

        def triton(kernel, *args, **kwargs):
            self._count(kernel.fn.__name__, {"elementwise bytes": sum(_sizes(args, kwargs))})
            return run_triton(kernel, *args, **kwargs)

        tilelang_kernels._kernel = tilelang
        JITFunction.run = triton

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self._count(operator.overloadpacket.__name__, _operator_work(operator, args, kwargs or {}, result))
        return result

    def whole_model(self, architecture):
        """Returns the traced work, plus that of the layers which were left out."""

        def kind(layer):
            return layer in architecture.experts.layers, architecture.attention.has_indexer[layer]

        traced = {kind(layer): self.work[layer] for layer in range(LAYERS)}
        return sum([*self.work.values(), *(traced[kind(n)] for n in range(LAYERS, architecture.layers))], Counter())


def _sample(tokens, architecture):
    """A sample that takes `tokens` places in a pack, with routes that give all experts the same load."""
    from postrain.samples import Completion, Sample

    experts = architecture.experts
    routes = np.arange(tokens * experts.top_k).reshape(tokens, 1, -1) % experts.count
    sampled = tokens + 1 - PROMPT_TOKENS
    routes = routes.astype(np.uint8).repeat(architecture.layers, 1)
    return Sample([1] * PROMPT_TOKENS, Completion([2] * sampled, [-1.0] * sampled, "length", 0, routes=routes), 1.0)


def _trace_rank(folder, overrides):
    """Runs in a process that has the simulated GPU."""
    from postrain.hydra_config import load_config
    from postrain.models import read_architecture
    from postrain.trainer.trainer import Trainer

    model = folder / "model"
    config = load_config(["+experiment=glm_nvfp4", f"model.path={model}", f"model.layers={LAYERS}", *overrides])
    assert config.trainer.recompute, "Only recomputation shows which layer a backward pass belongs to."
    trainer = Trainer(config, model, "cuda:0", 0, f"file://{folder}/store")
    tokens = config.trainer.micro_batch_tokens
    lengths = [min(SAMPLE_TOKENS, tokens - start) for start in range(0, tokens, SAMPLE_TOKENS)]
    samples = [_sample(length, read_architecture(model, LAYERS)) for length in lengths]
    with Trace(trainer.model.decoder.layers) as trace:
        trainer.compute_gradients(samples)
    work = [[unit, kernel, size] for (unit, kernel), size in trace.whole_model(read_architecture(model)).items()]
    replicas = config.trainer.workers // config.trainer.tp
    (folder / "work.json").write_text(json.dumps({"packs": SAMPLES * SAMPLE_TOKENS / tokens / replicas, "work": work}))
    os._exit(0)  # like an actor, it never shuts its engine down


def trace_pack(overrides=()):
    """Returns how many packs a rank has in an update, and for each unit of work, each kernel's share of one pack."""
    from postrain.cluster.start import actor_environment
    from tests.simulated_gpu.checkpoints import write_glm
    from tests.simulated_gpu.device.environment import B200, Node, build_driver

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in ("driver", "model"):
            (folder / name).mkdir()
        write_glm(folder / "model")
        node = Node(build_driver(folder / "driver"), folder / "node", B200, 8, engine_ranks=8)
        environment = os.environ | node.environment() | actor_environment(True)
        command = [sys.executable, "-m", "benchmarks.traced_update", "--rank-in", scratch, *overrides]
        subprocess.run(command, env=environment, check=True)
        found = json.loads((folder / "work.json").read_text())
    work = defaultdict(Counter)
    for unit, kernel, size in found["work"]:
        work[unit][kernel] = size
    return found["packs"], work


def seconds(work):
    """Returns a pack's time at the best and at the worst rates. No two kinds of work are taken to overlap."""
    return [sum(work[unit].total() / rates[case] for unit, rates in RATES.items()) for case in (0, 1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="of +experiment=glm_nvfp4")
    parser.add_argument("--operators", type=int, default=0, metavar="N", help="list each count's N largest parts")
    parser.add_argument("--rank-in", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank_in:
        _trace_rank(arguments.rank_in, arguments.overrides)
    packs, work = trace_pack(arguments.overrides)
    print(f"{'One pack on one rank':<42}{'Count':>10}  Estimated seconds")
    for unit, kernels in sorted(work.items()):
        times = " to ".join(dict.fromkeys(f"{kernels.total() / rate:.2f}" for rate in RATES.get(unit, ())))
        print(f"{unit:<42}{kernels.total():>10.4g}  {times}")
        for kernel, size in kernels.most_common(arguments.operators):
            print(f"    {kernel:<38}{size:>10.4g}")
    best, worst = (packs * each / 60 for each in seconds(work))
    print(f"Estimate for {SAMPLES} samples of {SAMPLE_TOKENS} tokens: {best:.1f} to {worst:.1f} minutes")


if __name__ == "__main__":
    main()
