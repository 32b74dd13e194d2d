"""Tuning results: their addresses, their format, and where they are kept."""
