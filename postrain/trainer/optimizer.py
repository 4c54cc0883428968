"""AdamW on the adapter's master weights, with gradients summed over all ranks that hold a factor.

The update is PyTorch's fused AdamW, called in its functional form. The class `torch.optim.AdamW` gives the same bits,
but refuses a pipeline stage that has no adapter weights, and allocates its moments only in the first step. They must
exist before that, for the memory audit to count them and for a checkpoint to load into them.
"""

import math

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor
from torch.optim.adamw import adamw

from postrain.algo.recipe import Recipe
from postrain.config import OptimConfig
from postrain.trainer.lora import Lora

MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """Holds the gradients and AdamW's state for this rank's part of the adapter.

    One update is:

        optimizer.zero_gradients()
        ...  # backward passes, which add to each parameter's .grad
        optimizer.step(optimizer.reduce_gradients(), config.optim, recipe)

    Attributes:
        steps: The updates made so far, for Adam's bias correction. A resume sets it.
        gradients: Two flat float32 buffers, keyed by whether their factors are split by expert.
        moments: For each of `MOMENTS`, a tensor of the parameter's shape for each parameter's name.
    """

    def __init__(self, lora: Lora) -> None:
        self.lora = lora
        self.steps = 0
        # One flat buffer for the factors that are split by expert and one for the others: one all-reduce each.
        self.gradients = {per_expert: self._gradient_buffer(per_expert) for per_expert in (False, True)}
        self.moments = {
            moment: {name: torch.zeros_like(parameter) for name, parameter in lora.parameters.items()}
            for moment in MOMENTS
        }

    def _gradient_buffer(self, per_expert: bool) -> Tensor:
        """Allocates one flat buffer, and makes the `.grad` of each of these parameters a view of it."""
        parameters = [p for name, p in self.lora.parameters.items() if self.lora.factors[name].per_expert == per_expert]
        sizes = [parameter.numel() for parameter in parameters]
        buffer = torch.zeros(sum(sizes), device=self.lora.ranks.device)
        for parameter, view in zip(parameters, buffer.split(sizes), strict=True):
            parameter.grad = view.view_as(parameter)
        return buffer

    def reset(self) -> None:
        """Forgets the moments and the step count, for a new run on the same engines."""
        self.steps = 0
        for moment in self.moments.values():
            for tensor in moment.values():
                tensor.zero_()

    def zero_gradients(self) -> None:
        for buffer in self.gradients.values():
            buffer.zero_()

    def reduce_gradients(self) -> float:
        """Sums the gradients over the ranks, and returns the whole adapter's gradient norm.

        Each rank's loss is already weighted for the whole minibatch, so sums are all that is needed.
        """
        ranks = self.lora.ranks
        squares = torch.zeros((), dtype=torch.float64, device=ranks.device)
        for per_expert, group in (
            (False, parallel_state.get_tensor_and_data_parallel_group()),
            (True, parallel_state.get_expert_data_parallel_group()),
        ):
            buffer = self.gradients[per_expert]
            if len(buffer):
                dist.all_reduce(buffer, group=group)
                if ranks.owns(per_expert):  # in pieces, as one long float32 sum loses digits
                    squares += torch.stack([piece.square().sum() for piece in buffer.split(1 << 22)]).double().sum()
        dist.all_reduce(squares)
        return math.sqrt(squares.item())

    @torch.no_grad()
    def step(self, grad_norm: float, config: OptimConfig, recipe: Recipe) -> None:
        """Clips the gradients to `config.max_grad_norm`, and makes one update at the recipe's scheduled rates."""
        parameters = list[Tensor](self.lora.parameters.values())
        first_moments, second_moments = (list(self.moments[moment].values()) for moment in MOMENTS)
        if grad_norm > config.max_grad_norm:
            for buffer in self.gradients.values():
                buffer *= config.max_grad_norm / grad_norm
        adamw(
            parameters,
            [parameter.grad for parameter in parameters if parameter.grad is not None],
            first_moments,
            second_moments,
            max_exp_avg_sqs=[],
            state_steps=list(torch.full((len(parameters),), float(self.steps), device=self.lora.ranks.device).unbind()),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=config.betas[0],
            beta2=config.betas[1],
            lr=recipe.lr,
            weight_decay=recipe.weight_decay,
            eps=config.eps,
        )
        self.steps += 1
