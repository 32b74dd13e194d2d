"""Writes a kernel as C. Callers start at `kernel.emit`."""
