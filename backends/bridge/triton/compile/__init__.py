"""Patches around `triton.compile`, which give each kernel its full key."""
