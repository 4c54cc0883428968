"""Operations on each row by itself. Each is one pass, where PyTorch would make several and round after each."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from postrain.cpu_kernels import row_kernel as kernel
from postrain.cpu_kernels.launch import whole_lines
from postrain.cpu_kernels.matrices import NVFP4, Matrix, fields, with_contiguous_rows


def _run(operation: int, like: Tensor, matrices: Sequence[int], option: int = 0, number: float = 0.0) -> None:
    """Launches an operation for each row of `like`. `matrices` are the fields of those that it takes."""
    rows, columns = like.shape
    buffer_bytes = whole_lines(4 * columns)
    unused = [0] * (len(Matrix._fields) * kernel.MATRICES - len(matrices))
    arguments = operation, rows, columns, buffer_bytes, option, number, *matrices, *unused
    kernel.ROWWISE(arguments, kernel.BUFFERS * buffer_bytes, rows * columns)


def _fields_of(*tensors: Tensor) -> list[int]:
    return [field for tensor in tensors for field in fields(tensor)]


def _as_rows(tensor: Tensor) -> Tensor:
    return with_contiguous_rows(tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1]))


def _require(fits: bool, *tensors: Tensor) -> None:
    """Raises unless the shapes fit, as the kernel would read beyond them."""
    if not fits:
        raise ValueError(f"These shapes do not fit: {[tuple(tensor.shape) for tensor in tensors]}.")


def decode(codes: Tensor, block_scales: Tensor, out: Tensor) -> None:
    """Sets `out` to code * block scale. All three are contiguous."""
    out = out.view(-1, 2 * codes.shape[-1])
    _run(kernel.DECODE, out, (codes.data_ptr(), NVFP4, codes.shape[-1], block_scales.data_ptr(), *fields(out)))


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
    """Normalizes the last dimension and multiplies by `weight`, or by 1 + `weight`. The result has that one's type."""
    _require(x.shape[-1:] == weight.shape, x, weight)
    rows = _as_rows(x)
    out = weight.new_empty(x.shape)
    _run(kernel.RMS_NORM, rows, _fields_of(rows, weight, _as_rows(out)), zero_centered, eps)
    return out


def rms_norm_backward(x: Tensor, weight: Tensor, eps: float, zero_centered: bool, grad: Tensor) -> Tensor:
    """Returns the gradient of `x`, given that of `rms_norm`'s result."""
    rows = _as_rows(x)
    grad = _as_rows(grad)
    out = x.new_empty(x.shape)
    _run(kernel.RMS_NORM_BACKWARD, rows, _fields_of(rows, weight, grad, _as_rows(out)), zero_centered, eps)
    return out


def swiglu(gate: Tensor, up: Tensor, weights: Tensor) -> Tensor:
    """Returns `silu(gate) * up * weights[:, None]`. The rows of the first two are contiguous."""
    _require(gate.shape == up.shape and gate.shape[:1] == weights.shape, gate, up, weights)
    weights = weights.float().contiguous()
    out = gate.new_empty(gate.shape)
    _run(kernel.SWIGLU, out, _fields_of(gate, up, weights, out))
    return out


def swiglu_backward(gate: Tensor, up: Tensor, weights: Tensor, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `swiglu`'s arguments, given that of its result. The last is float32."""
    weights = weights.float().contiguous()
    grad = with_contiguous_rows(grad)
    of_gate = gate.new_empty(gate.shape)
    of_up = up.new_empty(up.shape)
    of_weights = torch.empty_like(weights)
    _run(kernel.SWIGLU_BACKWARD, gate, _fields_of(gate, up, weights, grad, of_gate, of_up), of_weights.data_ptr())
    return of_gate, of_up, of_weights


def sum_rows(source: Tensor, places: Tensor, out: Tensor) -> None:
    """Sets each row of `out` to the sum of the rows of `source` that its row of int64 `places` names. -1 names none."""
    _require(out.shape == (places.shape[0], source.shape[1]) and places.dtype == torch.int64, source, places, out)
    of_places = places.data_ptr(), 0, 8 * places.stride(0), 0
    _run(kernel.SUM_ROWS, out, (*fields(source), *of_places, *fields(out)), places.shape[1])


def rotate(x: Tensor, cos_sin: Tensor, head_dim: int) -> None:
    """Turns the first values of each head of `[tokens, heads * head_dim]` in place, pairing their two halves.

    A token's row of `cos_sin` has the cosines and then the sines. Each product is rounded, as in PyTorch.
    """
    _require(cos_sin.shape[0] >= x.shape[0] and cos_sin.shape[1] <= head_dim and x.stride(1) == 1, x, cos_sin)
    _run(kernel.ROTATE, x, _fields_of(x, cos_sin), head_dim, cos_sin.shape[1])


def store(keys: Tensor, values: Tensor, cache: Tensor, places: np.ndarray) -> None:
    """Copies `[tokens, heads, width]` keys and values into a contiguous `[blocks, heads, slots, 2 * width]` cache.

    The contiguous int64 `places` have a slot for each of the first tokens, counted through all blocks, or -1 for none.
    """
    tokens, heads, width = keys.shape
    blocks, _, slots, _ = cache.shape
    fits = values.shape == keys.shape and cache.shape[1::2] == (heads, 2 * width) and cache.is_contiguous()
    _require(fits and places.dtype == np.int64 and len(places) <= tokens, keys, values, cache)
    _require(places.max(initial=-1) < blocks * slots, cache)
    keys, values = (with_contiguous_rows(each[: len(places)].flatten(1)) for each in (keys, values))
    of_places = places.ctypes.data, 0, 0, 0
    _run(kernel.STORE, keys, (*_fields_of(keys, values), *of_places, *fields(cache.view(-1, 2 * width))), slots, heads)


def draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """Returns each row's token at which the softmax's cumulative sum passes that row's `uniform` number in [0, 1).

    A row with a NaN gets the first token. The sampler reports it through that token's logprob.
    """
    _require(logits.shape[:1] == uniform.shape, logits, uniform)
    logits = with_contiguous_rows(logits)
    uniform = uniform.double().contiguous()
    tokens = torch.empty_like(uniform, dtype=torch.int64)
    _run(kernel.DRAW, logits, (*fields(logits), uniform.data_ptr(), 0, 0, 0, tokens.data_ptr(), 0, 0, 0), 0, 1.0)
    return tokens


def logprobs_and_entropy(logits: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Returns each row's logprob of its label, and its entropy, under the softmax of `logits * scale`."""
    logits = with_contiguous_rows(logits)
    chosen = logits.gather(1, labels[:, None].long()).float()
    logprobs = chosen.new_empty(len(labels))
    entropy = chosen.new_empty(len(labels))
    _run(kernel.LOGPROBS, logits, _fields_of(logits, chosen, logprobs, entropy), 0, scale)
    return logprobs, entropy


def logprobs_and_entropy_backward(
    logits: Tensor, labels: Tensor, scale: float, of_logprobs: Tensor, of_entropy: Tensor
) -> Tensor:
    """Returns the gradient of `logits`, given those of the two results."""
    logits = with_contiguous_rows(logits)
    grads = torch.stack([of_logprobs, of_entropy], 1).float()
    out = logits.new_empty(logits.shape)
    _run(kernel.LOGPROBS_BACKWARD, logits, _fields_of(logits, grads, out), 0, scale)
    return out.scatter_add_(1, labels[:, None], (scale * grads[:, :1]).to(out.dtype))
