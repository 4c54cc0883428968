"""The files that a run leaves behind: its folder, checkpoints and the guard's events."""
