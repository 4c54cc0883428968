"""The learning algorithm, as pure functions.

`recipe` says what a step learns with, `advantages` compares the rewards of a group, `loss` turns advantages and
logprobs into a loss per token, and `attribution` measures each term's share of the gradient.
"""
