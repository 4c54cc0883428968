"""A platform for the official vLLM wheel on a CPU. Its scheduler, caches, models and LoRA manager run unchanged."""
