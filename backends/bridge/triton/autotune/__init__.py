"""Patches to `triton.autotune`."""
