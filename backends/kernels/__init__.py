"""What a kernel is made of: its functions, its target, the Triton that compiles it, and the knobs at that moment."""
