"""The kinds of attention, one in each file. `base.Attention` says what a new kind has to provide."""
