"""Patches to the backends: their tools, their libraries and their builder."""
