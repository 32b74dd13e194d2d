"""Patches on the way of a launch."""
