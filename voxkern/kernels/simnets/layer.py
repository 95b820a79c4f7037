"""The compile-time constants of the SimNets kernels, and the arguments that all of them take."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from torch import Tensor

from voxkern.geometry.formula import MAX_CANCELLATION, MAX_TF32_CANCELLATION, Formula
from voxkern.geometry.simnets import PatchGeometry, Regions
from voxkern.geometry.window import next_power_of_two
from voxkern.kernels.constant import Constant
from voxkern.kernels.indexing import encode, index_dtype
from voxkern.kernels.simnets.config import PatchConfig
from voxkern.kernels.simnets.heuristic import MIN_MATMUL_BLOCK, tiles_by_region
from voxkern.kernels.strided import Access, access_of, significant_strides
from voxkern.portable.formats import accumulator_dtype, new_tensor
from voxkern.portable.simnets.similarity import log_terms
from voxkern.portable.simnets.statistics import Statistics
from voxkern.runtime.plan import Plan

# The tables' innermost axis. "taps" is the user's layout, and so needs no copy.
TableOrder: TypeAlias = Literal["taps", "channels", "instances"]
_FALLBACK_PROGRAMS = 128
_Config = TypeVar("_Config", bound=PatchConfig)


class LayerConstants(Constant):
    """A layer's compile-time constants. Tuples have one value for each of the axes (c, [d,] h, w)."""

    taps: tuple[int, ...]
    stride: tuple[int, ...]
    before: tuple[int, ...]
    is_padded: tuple[bool, ...]
    region: tuple[int, ...]  # This and `periodic` are the fields of geometry's Regions.
    periodic: tuple[bool, ...]
    by_region: bool  # the rows of a tile share a region; otherwise they are in the output's order
    length: int  # taps in a patch
    instances: int
    order: TableOrder  # With "channels", taps are ordered ([d,] h, w, c), and block_taps divides c.
    name: str  # the formula's name
    is_mex: bool
    normalised: bool
    skips_nan: bool
    factorised: bool  # the matmul algorithm applies
    precision: str  # "ieee", "tf32" or "tf32x3"
    # Only channels-last tensors are accessed in vectors. Others coalesce along their innermost axis.
    x_access: Access
    y_access: Access
    block_rows: int
    block_instances: int
    block_taps: int
    index: Any  # the dtype of offsets

    @property
    def max_cancellation(self) -> int:
        return MAX_TF32_CANCELLATION if self.precision == "tf32" else MAX_CANCELLATION

    @property
    def factor(self) -> float:
        """The factor on each of a similarity's terms."""
        return 0.5 if self.normalised else 1.0


class EncodedInput(NamedTuple):
    """The input tensor, and its grid of patch positions. All fields but `x` are encoded."""

    x: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    positions: tuple[int, ...]  # (C', [D',] H', W')


class Tables(NamedTuple):
    """The parameters, as (region, instance, tap) in a `TableOrder`, and tables derived from them."""

    anchors: Any  # offsets, or templates
    gains: Any  # epsilon, or weights
    # The matmul algorithm first subtracts MEX's peaks, or each tap's mean template.
    patch_peaks: Any = None
    anchor_peaks: Any = None
    centres: Any = None
    logs: Any = None  # the log terms of a normalised similarity's weights


class OutputGradient(NamedTuple):
    """The output gradient and the saved per-output statistics, which both gradient kernels take."""

    dy: Tensor
    dy_strides: tuple[int, ...]
    strides: tuple[int, ...]  # the strides of `scale` and `peak`
    scale: Tensor | None = None
    peak: Tensor | None = None


def is_channels_inner(tensor: Tensor) -> bool:
    return access_of(tensor if tensor.dim() == 5 else tensor.unsqueeze(2)).channels_inner


class BoundLayer:
    """A layer with one pass's operands. It builds the arguments of that pass's kernel, and launches it."""

    def __init__(
        self,
        plan: Plan,
        operands: Sequence[Tensor],
        geometry: PatchGeometry,
        formula: Formula,
        precision: str,
        channels_last: bool,
        is_windowed: bool = False,
    ) -> None:
        self.plan, (self.input, self._anchors, self._gains) = plan, operands
        self.geometry, self.formula, self.channels_last = geometry, formula, channels_last
        self.by_region = tiles_by_region(geometry, formula) and not is_windowed
        self.fallback_flag: Tensor | None = None  # set after `windowed`; 1 if the pass must be rerun
        self.precision, self.factorised = precision, formula.factorises(geometry)

    def fitted(self, config: _Config, taps: int, as_matmul: bool = False) -> _Config:
        """Shrink the config's blocks to the layer's size, but not below the minimum for a matmul."""
        min_block = MIN_MATMUL_BLOCK if self.factorised or as_matmul else 1
        instances = min(config.block_instances, next_power_of_two(self.geometry.instances))
        taps = min(config.block_taps, next_power_of_two(taps))
        rows, instances, taps = (max(block, min_block) for block in (config.block_rows, instances, taps))
        return replace(config, block_rows=rows, block_instances=instances, block_taps=taps)

    def grid(self, lengths: Sequence[int]) -> tuple[int, int]:
        """Return the number of row groups that share no tile, and the rows in the largest group."""
        if not self.by_region:
            return 1, self.geometry.batch * math.prod(lengths)
        groups = map(Regions.groups, self.geometry.regions, lengths)
        return math.prod(groups), self.geometry.region_rows(lengths)

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        """Launch the kernel. As a fallback, a few programs loop over the tiles, so a no-op is cheap."""
        fallback = () if self.fallback_flag is None else (self.fallback_flag, *encode([programs]))
        programs = min(programs, _FALLBACK_PROGRAMS) if fallback else programs
        self.plan.launch(kernel, programs, fallback=fallback, **arguments)

    def any_flag(self, flags: Tensor) -> Tensor:
        """Reduce the programs' fallback flags to one scalar, on the device."""
        flag = self.plan.empty(dtype=flags.dtype)
        self.plan.call(Tensor.amax, flags, returns=flag)
        return flag

    def _vector_length(self, tensor: Tensor | None) -> int:
        """Return the channels per vector, for `tensor` and for float32 tensors with the same layout."""
        channels = self.geometry.axes[0]
        if tensor is None or not self.factorised or channels.padded_size != channels.taps or channels.before:
            return 1
        access = access_of(tensor if tensor.dim() == 5 else tensor.unsqueeze(2))
        return min(access.vector, 4) if access.channels_inner else 1

    def output_gradient(self, dy: Tensor, statistics: Statistics) -> OutputGradient:
        output = new_tensor(dy.shape, dy.dtype, "meta", self.channels_last)
        dy_strides, strides = (encode(significant_strides(tensor)) for tensor in (dy, output))
        return OutputGradient(dy, dy_strides, strides, *statistics.per_entry[:2])

    def arguments(
        self,
        config: PatchConfig,
        statistics: Statistics | None,
        others: Sequence[Tensor],
        order: TableOrder,
        channels_inner: tuple[bool, bool],
        *,
        with_logs: bool = False,
        by_region: bool = False,
        vectors: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> dict[str, Any]:
        """Return the keyword arguments that all the kernels take. `others` are the launch's other tensors.

        `channels_inner` and `vectors` are (x, y) pairs. `vectors` holds the tensor if a tile's columns are
        its adjacent channels.
        """
        geometry, formula = self.geometry, self.formula
        tables = self.tables(order, with_logs, statistics)
        counts = [
            *(2 * (axis.padded_size + axis.stride) for axis in geometry.axes),
            *map(geometry.region_rows, (geometry.positions, geometry.cells)),
            geometry.batch * math.prod(geometry.cells),
        ]
        _, taps, stride, _, before, after = zip(*geometry.axes, strict=True)
        region, periodic = zip(*geometry.regions, strict=True)
        constants = LayerConstants(
            taps=taps,
            stride=stride,
            before=before,
            is_padded=tuple(any(sides) for sides in zip(before, after, strict=True)),
            region=region,
            periodic=periodic,
            by_region=by_region or self.by_region,
            length=geometry.taps,
            instances=geometry.instances,
            order=order,
            name=formula.name,
            is_mex=formula.is_mex,
            normalised=formula.normalised,
            skips_nan=formula.skips_nan,
            factorised=self.factorised,
            precision=self.precision,
            x_access=Access(channels_inner[0], self._vector_length(vectors[0])),
            y_access=Access(channels_inner[1], self._vector_length(vectors[1]) if self.channels_last else 1),
            block_rows=config.block_rows,
            block_instances=config.block_instances,
            block_taps=config.block_taps,
            index=index_dtype(self.input, tables.anchors, *others, counts=counts),
        )
        shape, positions = encode(geometry.input_shape), encode(geometry.positions)
        return {
            "input": EncodedInput(self.input, shape, encode(significant_strides(self.input)), positions),
            "tables": tables,
            "outside": formula.outside,
            "LAYER": constants,
            "num_warps": config.num_warps,
            "num_stages": config.num_stages,
        }

    def tables(
        self, order: TableOrder, with_logs: bool = False, statistics: Statistics | None = None
    ) -> Tables:
        inner = {"instances": 1, "channels": 2, "taps": -1}[order]
        plan, centres, logs = self.plan, None, None
        anchors = plan.contiguous(self._anchors.movedim(inner, -1))
        if self.formula.is_mex:
            peaks = statistics[3:] if statistics and statistics.patch_peaks.numel() else ()
            return Tables(anchors, self._gains, *peaks)
        weights, dtype = plan.contiguous(self._gains.movedim(inner, -1)), accumulator_dtype(anchors.dtype)
        if with_logs and self.formula.normalised:
            logs, fudge = plan.empty(*weights.shape, dtype=dtype), self.formula.fudge
            plan.call(lambda table: log_terms(table.to(dtype), fudge), weights, returns=logs)
        if self.factorised:
            axis = -1 if order == "instances" else 1
            centres = plan.empty(*anchors.select(axis, 0).shape, dtype=dtype)
            plan.call(lambda table: table.mean(axis, dtype=dtype), anchors, returns=centres)
        return Tables(anchors, weights, centres=centres, logs=logs)
