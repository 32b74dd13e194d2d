"""What acts on Triton: the bridge, the cache, the builder, the CPU backend and the tools built on them."""
