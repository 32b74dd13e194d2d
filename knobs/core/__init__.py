"""Descriptors, sources and scopes. Nothing here knows of Triton."""
