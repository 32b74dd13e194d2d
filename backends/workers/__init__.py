"""Processes that compile kernels, for `knobs warm` and for the candidates of an autotuned kernel."""
