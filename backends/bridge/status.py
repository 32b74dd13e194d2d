"""Holds what the parts of the bridge need to know of `install()`, and of torch's precompile artifacts."""

installed = False
captures_artifact = False
has_loaded_artifact = False
