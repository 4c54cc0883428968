"""The built-in rewards as functions in TRL's form, to wrap or to try.

Each takes a list of `completions` and the row's columns as lists of the same length, and returns a list of rewards. A
wrapper that passes on its `**kwargs` gets the same verdicts as `reward.fn=math` does:

    from postrain.rewards import math

    def signed(completions, **kwargs):
        return [2 * right - 1 for right in math(completions, **kwargs)]
"""

from postrain.tasks.builtin_rewards.functions import exact_match, math, regex

__all__ = ["exact_match", "math", "regex"]
