"""The patches to Triton, by topic."""
