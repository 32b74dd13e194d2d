"""The patches to torch, by topic."""
