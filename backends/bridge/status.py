"""What the parts of the bridge need to know of `install()`."""

installed = False
