"""A simulated NVIDIA card. docs/simulation.md says how it works, and what it cannot see."""
