"""Max and average pooling: `forward` and `input_gradient`.

Each thread makes an item: a few neighbouring results along w. `layout` works out the loads of an item before
the kernel is compiled, and `lines` makes them. Winners record which input was each window's maximum.
"""
