"""Proofs that the loaded engines can do the run."""
