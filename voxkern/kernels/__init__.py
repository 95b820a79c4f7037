"""Triton kernels and their launchers: a folder per family, and a file per pass.

A launcher takes a launch plan, tensors, a geometry and a config, and adds the launches that fill its result.
Configs, heuristics and the choice of algorithm can be imported without Triton. In a kernel:

- CAPITALS are known at compile time, as are the members of a `Constant`.
- Sizes and strides arrive encoded, and `indexing.decode` gives their values.
- Tiles in registers cannot be indexed at run time, so several accumulators are a list, and a comprehension
  over `tl.tuple(range(N))` is a loop that the compiler unrolls.
"""
