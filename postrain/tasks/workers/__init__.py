"""Processes that run the user's rewards and tools, so that a call which hangs or crashes can be ended."""
