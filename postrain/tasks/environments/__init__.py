"""Multi-turn episodes, in which the user's environment replies to the model."""
