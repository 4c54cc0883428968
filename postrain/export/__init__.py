"""Takes a trained adapter out of a run, in the forms that other programs load."""
