"""`algo.loss=file.py:function`: what the function must return, and its trial before the engines load."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from postrain.algo.loss import OWN_METRICS
from postrain.errors import PostrainError
from postrain.tasks.own_objective.function import OwnFunction

_TRIAL_LENGTHS = (1, 2, 5, 256)  # beside the longest


def _made_up_tokens(longest: int, advantages: float) -> dict[str, Any]:
    """Returns a loss function's keywords, over the range of values that a run can meet."""
    lengths = [min(length, longest) for length in (*_TRIAL_LENGTHS, longest)]
    noise = torch.rand(5, sum(lengths), generator=torch.Generator().manual_seed(0))
    logprobs = -20 * noise[0] ** 4
    # Other logprobs stay below 0, and their log-ratios add up to no more in a long sample than in a short one.
    sizes = torch.tensor(lengths)
    spread = (-logprobs).clamp(max=1) * (16 / sizes).sqrt().clamp(max=1).repeat_interleave(sizes)
    old_logprobs, rollout_logprobs = logprobs + spread * (2 * noise[2:4] - 1)
    return {
        "lengths": lengths,
        "logprobs": logprobs.requires_grad_(),
        "entropy": (12 * noise[1] ** 4).requires_grad_(),
        "old_logprobs": old_logprobs,
        "rollout_logprobs": rollout_logprobs,
        "advantages": advantages * (2 * noise[4] - 1),
    }


class OwnLoss(OwnFunction):
    """A `postrain.algo.loss.LossFunction`. After `check`, `needs_advantages` says whether it is 0 where they are."""

    key = "algo.loss"
    needs_advantages = False

    def __call__(self, **tokens: Any) -> tuple[Tensor, dict[str, Tensor]]:
        logprobs = tokens["logprobs"]
        if not len(logprobs):  # a rank's empty pack, on which `max` and the like would raise
            return logprobs, {}
        # Clones keep a function that works in place from changing what postrain goes on with.
        copies = {name: value.copy() if name == "lengths" else value.clone() for name, value in tokens.items()}
        with torch.device(logprobs.device):  # for the tensors that it makes
            result = self._call(copies)
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(metrics, Mapping):
            raise self._fault("must return a tensor, or a tensor and a dictionary of metrics.")
        for what, value in {"a loss": loss, **{f"the metric {name}": each for name, each in metrics.items()}}.items():
            if not isinstance(value, Tensor) or value.shape != logprobs.shape:
                got = f"the shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
                raise self._fault(
                    f"must return {what} for each token, as a tensor of the shape {list(logprobs.shape)}, and not "
                    f"{got}. postrain takes the mean."
                )
        named = {name if name == "clip_share" else OWN_METRICS + str(name): value for name, value in metrics.items()}
        return loss + 0 * logprobs, named  # a pack in which the loss is constant must still be passed backward

    def check(self, longest: int) -> None:
        """Tries the function on made-up tokens, with advantages and without."""
        try:
            _, gradients = self._tried(_made_up_tokens(longest, advantages=2.0))
            if not gradients.any():
                raise self._fault("has no gradient. Compute it from logprobs or entropy, without detaching them.")
            first_update = _made_up_tokens(longest, advantages=2.0)
            first_update |= dict.fromkeys(("old_logprobs", "rollout_logprobs"), first_update["logprobs"].detach())
            self._tried(first_update)
            loss, gradients = self._tried(_made_up_tokens(longest, advantages=0.0))
        except PostrainError as error:
            error.add_note("That was a trial on made-up tokens, before the engines load.")
            raise
        self.needs_advantages = not (loss.any() or gradients.any())

    def _tried(self, tokens: dict[str, Any]) -> tuple[Tensor, Tensor]:
        loss, _ = self(**tokens)
        try:
            inputs = tokens["logprobs"], tokens["entropy"]
            gradients = torch.cat(torch.autograd.grad(loss.sum(), inputs, materialize_grads=True))
        except RuntimeError as error:
            raise self._fault(f"cannot be differentiated: {error!s:.200}") from None
        for what, values in (("loss", loss), ("gradient", gradients)):
            if not math.isfinite(values.sum().item()):
                without = " where all advantages are 0" * (not tokens["advantages"].any())
                raise self._fault(f"has a {what} that is NaN or infinite{without}.")
        return loss, gradients
