"""Max and average pooling: `forward` and `input_gradient`.

Each thread computes a work item: a few adjacent results along W. `layout` plans an item's loads before the
kernel is compiled, and `rows` performs them. `portable/argmax.py` describes how a window's argmax is stored.
"""
