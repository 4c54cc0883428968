"""A layer of experts with LoRA, forward and backward, on NVFP4 weights and on plain ones with PyTorch's grouped GEMM.

python -m benchmarks.expert_layer [--models glm] [--tokens 16 2048]

It runs on a GPU if there is one, and then needs only PyTorch and Triton.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from postrain.nvfp4.codec import BLOCK, Packed
from postrain.nvfp4.groups import Groups
from postrain.nvfp4.ops import dequantize, grouped_linear, grouped_lora

SHAPES = {"granite": (1024, 512), "qwen3": (2048, 768), "glm": (6144, 2048)}  # hidden size, expert width
GPU = torch.cuda.is_available()
TOKENS = (8, 16, 64, 256, 1024, 2048, 4096) if GPU else (8, 64, 512, 4096)
_RANK, _EXPERTS = 16, 32
_CPU_PRODUCTS = 1 << 33  # per pass; a CPU gets fewer experts to stay near this
_ENOUGH_S = 1.0
Layer = Callable[[], Sequence[Tensor]]


def _counts(experts: int, tokens: int, skewed: bool) -> list[int]:
    """Skewed: a quarter of the experts, or at least one, get nothing, and the nth of the others a share of 1/n."""
    if not skewed:
        return [tokens] * experts
    empty = max(1, experts // 4)
    shares = 1 / torch.arange(1, experts - empty + 1)
    counts = (shares / shares.sum() * experts * tokens).round().long().tolist() + [0] * empty
    return [counts[i] for i in torch.randperm(experts)]


def _weight(experts: int, height: int, width: int) -> Packed:
    codes = torch.randint(256, (experts, height, width // 2), dtype=torch.uint8)
    scales = (torch.rand(experts, height, width // BLOCK) + 0.5).to(torch.float8_e4m3fn)
    return Packed(codes, scales, torch.full((experts,), width**-0.5 / 3))


class Case:
    def __init__(self, hidden: int, width: int, counts: list[int]) -> None:
        experts, self.counts = len(counts), counts
        self.packed = [_weight(experts, 2 * width, hidden), _weight(experts, hidden, width)]
        sides = [(hidden, width), (hidden, width), (width, hidden)]
        shapes = [shape for inputs, outputs in sides for shape in ((_RANK, inputs), (outputs, _RANK))]
        self.factors = [(torch.randn(experts, *shape) * shape[1] ** -0.5).requires_grad_() for shape in shapes]
        self.x, self.grad = torch.randn(2, sum(counts), hidden).bfloat16()

    def _run(self, x: Tensor, weights: Sequence[object], linear: Callable, lora: Callable) -> Sequence[Tensor]:
        x, factors = x.detach().requires_grad_(), self.factors
        gate, up = linear(x, weights[0]).chunk(2, 1)
        inner = F.silu(gate + lora(x, *factors[:2])) * (up + lora(x, *factors[2:4]))
        out = linear(inner, weights[1]) + lora(inner, *factors[4:])
        return [out.detach(), *torch.autograd.grad(out, [x, *factors], self.grad.to(x.dtype))]

    def nvfp4(self) -> Sequence[Tensor]:
        groups = Groups(self.counts)
        return self._run(
            self.x, self.packed, lambda x, w: grouped_linear(x, w, groups), lambda *each: grouped_lora(*each, groups)
        )

    def plain(self, dtype: torch.dtype) -> Layer:
        weights, x = [dequantize(weight, dtype) for weight in self.packed], self.x.to(dtype)
        ends = torch.tensor(self.counts).cumsum(0).int()

        def linear(x: Tensor, weight: Tensor) -> Tensor:
            return F.grouped_mm(x, weight.to(dtype).mT, offs=ends)

        return lambda: self._run(x, weights, linear, lambda x, a, b: linear(linear(x, a), b))


def _measure(layer: Layer) -> tuple[float, Tensor]:
    """The median of the passes in a second, without the first unless it is the only one."""
    seconds: list[float] = []
    while sum(seconds[GPU:]) < _ENOUGH_S:
        start = time.perf_counter()
        results = layer()
        if GPU:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return median(seconds[1:] or seconds), results[1].float()


def main(models: Sequence[str] = tuple(SHAPES), sizes: Sequence[int] = TOKENS) -> None:
    dtypes = [torch.bfloat16] if GPU else [torch.bfloat16, torch.float32]  # many CPUs only emulate bfloat16
    print(
        f"Expert layer on {torch.cuda.get_device_name() if GPU else 'the CPU'}: NVFP4's time, and its share of others'"
    )
    torch.manual_seed(0)
    with torch.device("cuda" if GPU else "cpu"):
        _measure(Case(64, 64, [8]).nvfp4)
        for model, tokens, skewed in ((m, t, s) for m in models for t in sizes for s in (False, True)):
            hidden, width = SHAPES[model]
            affordable = _CPU_PRODUCTS // (3 * hidden * width * max(32, tokens))
            experts = _EXPERTS if GPU else min(_EXPERTS, max(3 if skewed else 2, affordable))
            case = Case(hidden, width, _counts(experts, tokens, skewed))
            seconds, ours = _measure(case.nvfp4)
            line = f"{model:8}{experts:3} experts {tokens:5} tokens {'skewed' if skewed else 'even':7}"
            line += f"{seconds * 1e3:10.2f} ms"
            for dtype in dtypes:
                baseline, theirs = _measure(case.plain(dtype))
                assert (ours - theirs).norm() < 0.03 * theirs.norm(), "the input gradients differ"
                line += f"  {seconds / baseline:5.2f} of {str(dtype).removeprefix('torch.')}"
            stored = sum(part.nbytes for weight in case.packed for part in vars(weight).values())
            print(f"{line}  weights {stored / (experts * 3 * hidden * width * 2):.3f} of bfloat16", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=tuple(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS, help="per expert, on average")
    arguments = parser.parse_args()
    main(arguments.models, arguments.tokens)
