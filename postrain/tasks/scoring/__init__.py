"""Calls the reward functions, in processes of their own, on groups of episodes."""
