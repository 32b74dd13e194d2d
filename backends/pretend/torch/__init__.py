"""torch on a pretended card. Every tensor really lives on the CPU, and a mark on its storage makes it say `cuda`.

Two of torch's modes keep that up. `calls` sees the program's calls of torch, and takes `cuda` out of their arguments.
`operators` sees what torch then runs, also in a backward pass, and marks the results.
`cuda` stands in for `torch.cuda`.
"""
