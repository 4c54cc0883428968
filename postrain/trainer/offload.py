"""Moves the frozen weights to host memory and back, for GPUs that cannot hold both engines' bases."""

import torch
from torch import nn

from postrain.trainer.model import base_tensors


class Offload:
    """Moves a model's base between its device and the host. Only one of them has it, so it never exists twice."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        self._tensors = base_tensors(model)

    def to_host(self) -> None:
        self._move(torch.device("cpu"))

    def to_device(self) -> None:
        self._move(self._device)

    def _move(self, device: torch.device) -> None:
        for tensor in self._tensors:
            tensor.data = tensor.data.to(device)
