"""A cache as a kernel's author sees it: the variants of each kernel, what they use, and how two of them differ."""
