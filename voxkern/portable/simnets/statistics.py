"""The statistics that a SimNets forward pass saves for its backward pass, on either back end."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from voxkern.geometry.formula import Formula
from voxkern.geometry.simnets import PatchGeometry
from voxkern.portable.formats import accumulator_dtype


class Statistics(NamedTuple):
    """The saved statistics, in at least float32. Those that a layer does not need are empty.

    The first three are flat, with one element per output. The kernels store them in the output's order, and
    the torch fallback in the order of its chunks. A tap's weight in a MEX is
    |scale| * exp(|epsilon| * (sign * (x + o) - peak)). The matmul algorithm uses a patch peak plus an anchor
    peak in place of `peak`. `scale` is positive for its outputs, and never for an output that was computed
    term by term. L2 stores only that sign.
    """

    scale: Tensor
    peak: Tensor
    slope: Tensor  # the output's derivative in epsilon
    patch_peaks: Tensor  # (N, C', H', W')
    anchor_peaks: Tensor  # (region, instance)

    @property
    def per_entry(self) -> list[Tensor]:
        return [tensor for tensor in self[:3] if tensor.numel()]


def kept_planes(geometry: PatchGeometry, formula: Formula, wanted: Sequence[bool]) -> int:
    """Count the per-output statistics that the `wanted` gradients of the input, anchors and gains need."""
    if formula.name == "logsumexp" and wanted[2]:
        return 3
    if not any(wanted):
        return 0
    return 2 if formula.name in ("logsumexp", "max") else int(formula.factorises(geometry))


def new_statistics(
    output: Tensor, geometry: PatchGeometry, formula: Formula, planes: int, as_columns: bool = False
) -> Statistics:
    # The shapes differ so that checkpointing refuses statistics that it recomputed on the other back end.
    per_entry = (output.numel(), 1) if as_columns else (output.numel(),)
    dtype = accumulator_dtype(output.dtype)
    has_peaks = planes > 0 and formula.is_mex and formula.factorises(geometry)
    shapes = [
        *(per_entry if plane < planes else (0,) for plane in range(3)),
        *([(geometry.batch, *geometry.positions), geometry.anchors_shape[:2]] if has_peaks else [(0,)] * 2),
    ]
    return Statistics(*(output.new_empty(shape, dtype=dtype) for shape in shapes))
