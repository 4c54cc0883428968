"""Compares how well Granite learns a skill on its NVFP4 base, on its bfloat16 base, and in TRL."""
