"""Records the kernel variants that a program uses, and compiles them ahead of time without a GPU."""
