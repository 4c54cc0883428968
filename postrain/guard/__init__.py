"""Detects a collapse in a run's metrics, names its likely cause, and warns, stops or rolls back."""
