"""Frozen weights in NVFP4 or as plain floats: the codec, checkpoint files and kernels.

`formats.WeightFormat` is the way in for code that handles weights, and `ops` for code that multiplies by them.
"""
