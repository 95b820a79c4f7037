"""The torch fallback: every pass in plain torch ops, for when the kernels cannot run or would be slower."""
