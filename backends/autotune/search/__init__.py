"""Finds a winner for a key: by racing, timing or guessing, over backups of the tensors, and past the check."""
