"""Says why a kernel compiled: what its key was made of, and how that differs from the nearest earlier entry's."""
