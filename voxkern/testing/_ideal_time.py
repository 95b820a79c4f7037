"""The least time that any kernel could take for a pass on an H100 SXM, from the data sheet's rates."""

from voxkern.tuning.interface import Work

_SM_CLOCKS_PER_US = 132 * 1830  # At 1.83 GHz, 132 SMs make the data sheet's 989 TFLOP/s.
_FLOPS_PER_SM_CLOCK = {"half": 4096, "tf32": 2048, "tf32x3": 2048 / 3, "fma": 256}
_DRAM_BYTES_PER_US = 3.35e6


def ideal_us(work: Work) -> float:
    """Return the longer of two times: the useful FLOPs at peak rate, and each tensor once through DRAM."""
    flops_per_us = _SM_CLOCKS_PER_US * _FLOPS_PER_SM_CLOCK[work.unit]
    return max(work.flops / flops_per_us, work.bytes / _DRAM_BYTES_PER_US)
