"""Says why a kernel was compiled or tuned, and why `torch.compile` compiled a function again."""
