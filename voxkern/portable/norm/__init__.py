"""The torch fallback of the norms.

`formulas` is differentiable and traceable. `passes` saves time and memory: on a GPU it calls torch's own norm
kernels through `native`, and elsewhere it works one cache-sized block at a time.
"""
