"""MEX and similarity, which share three kernels: `forward`, `input_gradient` and `parameter_gradient`.

Each output compares a patch of the input with one instance of the parameters. `geometry.formula` defines
how, and the terms "anchors" and "gains". Each kernel has two algorithms. The matmul algorithm is fast but can
lose precision, so it has guards. The exact algorithm works term by term, and is the fallback for any tile
that fails a guard. A layer that does not factorise into matmuls always takes it. A "peak" is a maximum that
is subtracted before exp, and a "power" is such an exponential.
"""
