"""Holds what the parts of the bridge need to know of `install()`, torch's precompile artifacts and pretending."""

installed = False
captures_artifact = False
has_loaded_artifact = False
pretended_card: str | None = None
"""The value of `runtime.pretend` that is in force."""
