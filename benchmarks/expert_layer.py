"""A layer of experts with LoRA, forward and backward, on NVFP4 weights and on plain ones with PyTorch's grouped GEMM.

python -m benchmarks.expert_layer [--models glm] [--tokens 16 2048] [--experts 32]

It runs on a GPU if there is one, and then needs only PyTorch and Triton.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from itertools import product
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from postrain.nvfp4.adapted import Factors, adapted_linear
from postrain.nvfp4.codec import BLOCK, Packed
from postrain.nvfp4.groups import Groups
from postrain.nvfp4.ops import dequantize

SHAPES = {"granite": (1024, 512), "qwen3": (2048, 768), "glm": (6144, 2048)}  # hidden size, expert width
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
TOKENS = (8, 16, 64, 256, 1024, 2048, 4096) if GPU else (8, 64, 512, 4096)
_RANK = 16
_EXPERTS = 32
_CPU_PRODUCTS = 1 << 33  # per pass; a CPU gets fewer experts to stay near this
_ENOUGH_S = 2.0
_FEWEST_PASSES = 3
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
        experts = len(counts)
        self.counts = counts
        sides = [(hidden, width), (hidden, width), (width, hidden)]
        shapes = [shape for inputs, outputs in sides for shape in ((_RANK, inputs), (outputs, _RANK))]
        with DEVICE:  # not around the passes, where it would make each copy of the counts wait for the GPU
            self.packed = [_weight(experts, 2 * width, hidden), _weight(experts, hidden, width)]
            self.factors = [(torch.randn(experts, *shape) * shape[1] ** -0.5).requires_grad_() for shape in shapes]
            self.x, self.grad = torch.randn(2, sum(counts), hidden).bfloat16()

    def _run(self, x: Tensor, weights: Sequence[object], project: Callable) -> Sequence[Tensor]:
        x = x.detach().requires_grad_()
        adapters = list(zip(self.factors[::2], self.factors[1::2], strict=True))
        gate, up = project(x, weights[0], adapters[:2])
        (out,) = project(F.silu(gate) * up, weights[1], adapters[2:])
        return [out.detach(), *torch.autograd.grad(out, [x, *self.factors], self.grad.to(x.dtype))]

    def nvfp4(self) -> Sequence[Tensor]:
        groups = Groups(self.counts)

        def project(x: Tensor, weight: Packed, adapters: Sequence[Factors]) -> Sequence[Tensor]:
            return adapted_linear(x, weight, [b.shape[1] for _, b in adapters], adapters, groups)

        return self._run(self.x, self.packed, project)

    def plain(self, dtype: torch.dtype) -> Layer:
        weights = [dequantize(weight, dtype) for weight in self.packed]
        x = self.x.to(dtype)
        ends = torch.tensor(self.counts).cumsum(0).to(DEVICE, torch.int32)

        def linear(x: Tensor, weight: Tensor) -> Tensor:
            return F.grouped_mm(x, weight.to(dtype).mT, offs=ends)

        def project(x: Tensor, weight: Tensor, adapters: Sequence[Factors]) -> Sequence[Tensor]:
            outs = linear(x, weight).chunk(len(adapters), 1)
            return [out + linear(linear(x, a), b) for out, (a, b) in zip(outs, adapters, strict=True)]

        return lambda: self._run(x, weights, project)


def _timed(layer: Layer) -> float:
    start = time.perf_counter()
    layer()
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _compare(ours: Layer, theirs: Layer) -> tuple[float, float]:
    """Returns the median seconds of our pass, and the median of its shares of the next pass of theirs.

    The two take turns, so that both meet the same load on the machine.
    """
    got, wanted = (layer()[1].float() for layer in (ours, theirs))
    assert (got - wanted).norm() < 0.03 * wanted.norm(), "the input gradients differ"
    pairs: list[tuple[float, float]] = []
    while len(pairs) < _FEWEST_PASSES or sum(map(sum, pairs)) < _ENOUGH_S:
        pairs.append((_timed(ours), _timed(theirs)))
    return median(own for own, _ in pairs), median(own / other for own, other in pairs)


def _shape(model: str) -> tuple[int, int]:
    """Gives the hidden size and the expert width, of a name in `SHAPES` or of a text such as `4096x1536`."""
    if model in SHAPES:
        return SHAPES[model]
    hidden, width = map(int, model.split("x"))
    if min(hidden, width) <= 0 or hidden % BLOCK or width % BLOCK:
        raise ValueError(model)
    return hidden, width


def _line(model: str, tokens: int, skewed: bool, most_experts: int) -> str:
    hidden, width = _shape(model)
    affordable = _CPU_PRODUCTS // (3 * hidden * width * max(32, tokens))
    experts = most_experts if GPU else min(most_experts, max(3 if skewed else 2, affordable))
    case = Case(hidden, width, _counts(experts, tokens, skewed))
    seconds, share = _compare(case.nvfp4, case.plain(torch.bfloat16))
    line = f"{model:8}{experts:3} experts {tokens:5} tokens {'skewed' if skewed else 'even':7}{seconds * 1e3:10.2f} ms"
    line += f"  {share:5.2f} of bfloat16"
    if not (GPU or torch.cpu._is_avx512_bf16_supported()):  # such a CPU only emulates bfloat16
        line += f"  {_compare(case.nvfp4, case.plain(torch.float32))[1]:5.2f} of float32"
    stored = sum(part.nbytes for weight in case.packed for part in vars(weight).values())
    return f"{line}  weights {stored / (experts * 3 * hidden * width * 2):.3f} of bfloat16"


def main(models: Sequence[str] = tuple(SHAPES), sizes: Sequence[int] = TOKENS, experts: int = _EXPERTS) -> None:
    print(
        f"Expert layer on {torch.cuda.get_device_name() if GPU else 'the CPU'}: NVFP4's time, and its share of others'"
    )
    torch.manual_seed(0)
    Case(64, 64, [8]).nvfp4()  # loads the kernels
    for model, tokens, skewed in product(models, sizes, (False, True)):
        print(_line(model, tokens, skewed, experts), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = f"{', '.join(SHAPES)}, or a hidden size and an expert width in multiples of {BLOCK}, such as 4096x1536"
    parser.add_argument("--models", nargs="+", default=tuple(SHAPES), help=shapes)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS, help="per expert, on average")
    parser.add_argument("--experts", type=int, default=_EXPERTS, help="a CPU may get fewer")
    arguments = parser.parse_args()
    try:
        list(map(_shape, arguments.models))
    except ValueError:
        parser.error(f"--models takes {shapes}")
    if arguments.experts < 2 or min(arguments.tokens) < 1:
        parser.error("--experts takes 2 or more, and --tokens 1 or more")
    main(arguments.models, arguments.tokens, arguments.experts)
