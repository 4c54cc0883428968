"""Turns text and conversations into token ids, through the model's chat template."""
