"""The vLLM side: the packed base with the adapter as an overlay."""
