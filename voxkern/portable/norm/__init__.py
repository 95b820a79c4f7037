"""The norms in torch.

`formulas` can be differentiated and traced. `passes` spare time and memory: on a GPU through `native`, which
calls torch's own norm kernels, and elsewhere a block at a time.
"""
