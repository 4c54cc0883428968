"""The built-in advantage and loss, in the form that `algo.advantage` and `algo.loss` take, to wrap or to try.

from postrain.objectives import policy_loss

def sure_tokens_only(entropy, **tokens):
    loss, metrics = policy_loss(**tokens, clip_high=0.28)
    return loss * (entropy < 2), metrics
"""

from postrain.algo.advantages import group_relative
from postrain.algo.loss import policy_loss

__all__ = ["group_relative", "policy_loss"]
