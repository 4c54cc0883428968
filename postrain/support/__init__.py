"""Plumbing that knows nothing of training: files, caches, secrets and child processes."""
