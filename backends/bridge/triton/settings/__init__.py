"""Patches that make Triton read its settings through knobs."""
