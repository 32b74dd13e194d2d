"""Finds which knobs, and for which kernels, make a command fail."""
