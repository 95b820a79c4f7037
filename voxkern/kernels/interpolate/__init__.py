"""Interpolation and its gradient, which share one kernel, in `gather`. `argmax` reduces the same rows.

`positions` gives the sources of each result along an axis, and their weights. `layout` plans a thread's loads
before the kernel is compiled, and pooling's `rows` performs them.
"""
