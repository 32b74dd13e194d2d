"""Descriptors, layers and scopes. Nothing here knows of Triton."""
