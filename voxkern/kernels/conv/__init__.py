"""Convolutions: dense, grouped, depthwise and transposed.

Each pass has a file with its kernels and its launcher; start with `forward`. `forms` says which kernel a
layer takes, and `fusion` how to fuse other work into one. `config`, `heuristic`, `candidates` and
`depthwise_configs` choose tile sizes, and `division` divides the work among programs.
"""
