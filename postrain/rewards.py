"""The built-in rewards, to wrap or to try."""

from postrain.tasks.builtin_rewards.functions import exact_match, math, regex

__all__ = ["exact_match", "math", "regex"]
