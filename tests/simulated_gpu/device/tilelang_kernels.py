"""tilelang's kernels. Each is traced for real, holds its arguments against its signature, and returns zeros."""

import functools

import torch

from tests.simulated_gpu.device.launches import require_on_device

built = []  # each of these would take a real card's trainer up to a minute to compile


def _bind_sizes(name, buffer, tensor, sizes):
    wanted = [sizes.setdefault(str(size), given) for size, given in zip(buffer.shape, tensor.shape, strict=True)]
    wanted = [int(size) if str(size).isdigit() else bound for size, bound in zip(buffer.shape, wanted, strict=True)]
    if (wanted, f"torch.{buffer.dtype}", True) != (list(tensor.shape), str(tensor.dtype), tensor.is_contiguous()):
        raise RuntimeError(f"{name} takes {buffer.name} as contiguous {buffer.dtype} {wanted}, not {tensor.shape}.")


def _kernel(name, program, results, *arguments):
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    require_on_device(name, tensors)
    buffers = [program.buffer_map[parameter] for parameter in program.params if parameter in program.buffer_map]
    outputs = [buffers[index] for index in results]
    inputs = [buffer for buffer in buffers if not any(buffer.same_as(output) for output in outputs)]
    sizes = {}
    for buffer, tensor in zip(inputs, tensors, strict=True):
        _bind_sizes(name, buffer, tensor, sizes)
    made = [
        tensors[0].new_zeros([int(sizes.get(str(size), size)) for size in each.shape], dtype=getattr(torch, each.dtype))
        for each in outputs
    ]
    return made[0] if len(made) == 1 else made


def install(jit):
    def build(self, *args, **kwargs):
        program = self.get_tir(*args, **kwargs)
        built.append(name := str(program.attrs["global_symbol"]))
        return functools.partial(_kernel, name, program, self.out_idx or ())

    jit.JITImpl.__call__ = build
