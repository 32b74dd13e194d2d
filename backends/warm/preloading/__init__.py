"""Fetches a record's kernels in the background, and loads them onto the device before their launch."""
