"""Interpolation and its gradient, which are one gathering kernel: `gather`.

`positions` says which entries meet along an axis, and with what weight. `layout` works out a thread's loads
before the kernel is compiled, and pooling's `lines` makes them.
"""
