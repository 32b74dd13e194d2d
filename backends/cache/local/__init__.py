"""Cache folders: their entries, locks, counters and limits."""
