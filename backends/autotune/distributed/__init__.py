"""Makes ranks agree on their tuning results."""
