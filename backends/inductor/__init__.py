"""The kernels, graphs and tuning results of `torch.compile`, as entries of our cache. Nothing here imports torch."""
