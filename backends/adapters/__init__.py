"""The only modules that know where things are inside Triton and torch, and how their releases differ."""
