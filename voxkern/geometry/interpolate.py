"""Interpolation geometry: the sizes, and where each output lies in the input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from voxkern._errors import ArgumentError, UnsupportedError
from voxkern.geometry import arguments

LINEAR_MODES = ("linear", "bilinear", "trilinear")
MAX_REPEATS = 16  # torch's "nearest" picks the wrong elements for some larger factors
_MAX_FLOAT32_LENGTH = 2**24


def is_whole_nearest_exact(mode: str, scale_factor: Any) -> bool:
    """Whether this is "nearest-exact" with small integer factors, which gives the same as "nearest"."""
    factors = scale_factor if isinstance(scale_factor, (list, tuple)) else [scale_factor]
    return mode == "nearest-exact" and all(factor in range(1, MAX_REPEATS + 1) for factor in factors)


def is_disputed(lengths: Sequence[int], scale_factor: Any, recomputes: bool | None) -> bool:
    """Whether torch's own kernels disagree, as when a fractional factor keeps or doubles a length."""
    factors = scale_factor if isinstance(scale_factor, (tuple, list)) else [scale_factor] * len(lengths)
    for length, factor in zip(lengths, factors, strict=False):
        is_fraction = factor is not None and factor != int(factor)
        if is_fraction and (recomputes or _scaled(length, factor) in (length, 2 * length)):
            return True
    return False


class ScaledAxis(NamedTuple):
    """Output `o` lies at `o * scale` of the input, or at `(o + 0.5) * scale - 0.5` if it is centred."""

    size: int
    output_size: int
    scale: float

    @property
    def is_copied(self) -> bool:
        return self.size == self.output_size


class InterpolationGeometry(NamedTuple):
    """The sizes and mode of a volume's interpolation."""

    input_shape: tuple[int, ...]
    size: tuple[int, ...]
    factors: tuple[float, ...] = ()  # The user's scale factors, if `size` was computed from them.
    linear: bool = False
    align_corners: bool = False

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.input_shape[:2], *self.size)

    @property
    def taps(self) -> int:
        """The largest number of input elements that one output reads."""
        return 1 << self.linear * sum(not axis.is_copied for axis in self.axes)

    @property
    def is_centred(self) -> bool:
        return self.linear and not self.align_corners

    @property
    def used_factors(self) -> list[float | None]:
        """Each axis's scale factor, or None where the sizes set the scale. torch's kernels disagree when a
        length is kept, or is doubled in nearest mode. This is the rule of its CPU backward kernels.
        """
        return [
            None if self.align_corners or new == old or (new == 2 * old and not self.linear) else factor
            for old, new, factor in zip(
                self.input_shape[2:], self.size, self.factors or [None] * 3, strict=True
            )
        ]

    @property
    def axes(self) -> list[ScaledAxis]:
        ends = int(self.align_corners)
        return [
            ScaledAxis(old, new, 1 / factor if factor else (old - ends) / (new - ends) if new > ends else 0.0)
            for old, new, factor in zip(self.input_shape[2:], self.size, self.used_factors, strict=True)
        ]

    def position_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype of positions in an input of this dtype. torch's are float32 in nearest mode."""
        longest = max(max(axis[:2]) for axis in self.axes)
        is_wide = longest > _MAX_FLOAT32_LENGTH or (self.linear and dtype == torch.float64)
        return torch.float64 if is_wide else torch.float32

    def whole_factor(self, at: int) -> int | None:
        """Return axis `at`'s integer upsampling factor, or None if its sizes or scale do not give one."""
        factor, rest = divmod(self.size[at], self.input_shape[2 + at])
        return factor if rest == 0 and self.used_factors[at] in (None, factor) else None


def interpolation_geometry(
    input_shape: Sequence[int], size: Any, scale_factor: Any, mode: str, align_corners: bool | None
) -> InterpolationGeometry:
    """Validate a user's arguments. Lower ranks get leading unit axes."""
    rank, shape = len(input_shape) - 2, tuple(input_shape)
    if not 1 <= rank <= 3:
        raise UnsupportedError(f"input must be (N, C, *size) with 1 to 3 sizes, but has shape {shape}")
    if any(length == 0 for length in shape[1:]):
        raise ArgumentError(f"input may be empty only in its batch, but has shape {shape}")
    modes = "nearest", LINEAR_MODES[rank - 1]
    if not isinstance(mode, str) or mode not in modes:
        raise UnsupportedError(f"mode must be one of {modes} for an input of shape {shape}, but got {mode!r}")
    if mode == "nearest" and align_corners is not None:
        raise ArgumentError(f"align_corners must be None in mode 'nearest', but got {align_corners!r}")
    if (size is None) == (scale_factor is None):
        given = "neither" if size is None else "both"
        raise ArgumentError(f"exactly one of size and scale_factor must be given, but got {given}")

    units, factors = (1,) * (3 - rank), []
    if size is None:
        requested = _per_axis("scale_factor", scale_factor, rank)
        factors = [arguments.finite_number("scale_factor", factor) for factor in requested]
        sizes = [_scaled(length, factor) for length, factor in zip(shape[2:], factors, strict=True)]
        if any(length < 1 for length in sizes):
            raise ArgumentError(f"scale_factor must leave an output, but got {scale_factor} for {shape[2:]}")
        factors = [1.0] * (3 - rank) + factors
    else:
        sizes = [arguments.positive_integer("size", length) for length in _per_axis("size", size, rank)]
    arguments.check_elements("scale_factor" if factors else "size", "the output", sizes, shape[2:])
    return InterpolationGeometry(
        (*shape[:2], *units, *shape[2:]),
        (*units, *sizes),
        tuple(factors),
        mode != "nearest",
        arguments.flag("align_corners", align_corners, False),
    )


def _per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    items = arguments.listed(value) if arguments.is_sequence(value) else (value,) * rank
    if len(items) != rank:
        raise ArgumentError(f"{name} must be one number or have {rank} entries, but got {value!r}")
    return items


def _scaled(length: int, factor: float) -> Any:
    """Return the scaled length. An integer factor keeps floats out of a symbolic size."""
    return length * int(factor) if factor == int(factor) else torch.sym_int(length * factor)
