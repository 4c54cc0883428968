"""The vLLM side: the packed base with the adapter in a LoRA slot."""
