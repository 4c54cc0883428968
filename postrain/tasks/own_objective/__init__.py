"""The user's functions for `algo.advantage` and `algo.loss`."""
