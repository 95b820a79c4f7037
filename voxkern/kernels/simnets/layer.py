"""What the SimNets kernels know when they are compiled, and the arguments that all of them take."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from torch import Tensor

from voxkern.geometry.formula import MOST_CANCELLATION, MOST_TF32_CANCELLATION, Formula
from voxkern.geometry.simnets import PatchGeometry, Regions
from voxkern.geometry.window import next_power_of_two
from voxkern.kernels.constant import Constant
from voxkern.kernels.indexing import encode, index_dtype
from voxkern.kernels.simnets.config import PatchConfig
from voxkern.kernels.simnets.heuristic import LEAST_MATRIX_BLOCK, tiles_by_region
from voxkern.kernels.strided import Access, access_of, significant_strides
from voxkern.portable.formats import accumulator_dtype, new_tensor
from voxkern.portable.simnets.similarity import log_terms
from voxkern.portable.simnets.statistics import Statistics
from voxkern.runtime.plan import Plan

# What is innermost in the tables. With "taps" they are as the user has them, and need no copy.
TableOrder: TypeAlias = Literal["taps", "channels", "instances"]
_REDOING_PROGRAMS = 128
_Config = TypeVar("_Config", bound=PatchConfig)


class CompiledLayer(Constant):
    """What a kernel knows of its layer when it is compiled. Tuples have an entry for (c, [d,] h, w)."""

    taps: tuple[int, ...]
    stride: tuple[int, ...]
    before: tuple[int, ...]
    is_padded: tuple[bool, ...]
    region: tuple[int, ...]  # with `periodic`, as in geometry's Regions
    periodic: tuple[bool, ...]
    by_region: bool  # the rows of a tile share a region; otherwise they are in the output's order
    length: int  # taps in a patch
    instances: int
    order: TableOrder  # with "channels", taps count through ([d,] h, w, c), and blocks divide c
    name: str  # of the formula
    is_mex: bool
    normalised: bool
    skips_nan: bool
    factorised: bool  # it has a matrix form
    precision: str  # of its dots
    # Only channels-last ones can be vectors. The others coalesce along the axis that is innermost.
    x_access: Access
    y_access: Access
    block_rows: int
    block_instances: int
    block_taps: int
    index: Any  # the type of offsets

    @property
    def most_cancellation(self) -> int:
        return MOST_TF32_CANCELLATION if self.precision == "tf32" else MOST_CANCELLATION

    @property
    def factor(self) -> float:
        """Of a similarity's terms."""
        return 0.5 if self.normalised else 1.0


class Operands(NamedTuple):
    """The input, and the positions of its patches. All but `x` are encoded."""

    x: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    positions: tuple[int, ...]  # (C', [D',] H', W')


class Tables(NamedTuple):
    """The parameters, as (region, instance, tap) in some order, and what is derived from them."""

    anchors: Any  # offsets, or templates
    gains: Any  # epsilon, or weights
    # What a matrix form subtracts first: MEX's peaks, or each tap's mean template.
    patch_peaks: Any = None
    anchor_peaks: Any = None
    centres: Any = None
    logs: Any = None  # the log terms of a normalised similarity's weights


class Incoming(NamedTuple):
    """What both gradient kernels take of the output's side."""

    dy: Tensor
    dy_strides: tuple[int, ...]
    strides: tuple[int, ...]  # of the statistics
    scale: Tensor | None = None
    peak: Tensor | None = None


def is_channels_inner(tensor: Tensor) -> bool:
    return access_of(tensor if tensor.dim() == 5 else tensor.unsqueeze(2)).channels_inner


class PatchLayer:
    """One pass's operands, as its kernel takes them."""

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
        self.doubt: Tensor | None = None  # where `windowed` has run the pass: 1 if it must be redone
        self.precision, self.factorised = precision, formula.factorises(geometry)

    def fitted(self, config: _Config, taps: int, as_matrix: bool = False) -> _Config:
        """With blocks that are no larger than the layer needs, and no smaller than a matrix product does."""
        least = LEAST_MATRIX_BLOCK if self.factorised or as_matrix else 1
        instances = min(config.block_instances, next_power_of_two(self.geometry.instances))
        taps = min(config.block_taps, next_power_of_two(taps))
        rows, instances, taps = (max(block, least) for block in (config.block_rows, instances, taps))
        return replace(config, block_rows=rows, block_instances=instances, block_taps=taps)

    def grid(self, lengths: Sequence[int]) -> tuple[int, int]:
        """The groups of rows that tiles keep apart, and the rows in the largest, over positions or cells."""
        if not self.by_region:
            return 1, self.geometry.batch * math.prod(lengths)
        groups = map(Regions.groups, self.geometry.regions, lengths)
        return math.prod(groups), self.geometry.region_rows(lengths)

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        """After `windowed`, a few programs take turns at the tiles, so that doing nothing costs little."""
        if self.doubt is None:
            self.plan.launch(kernel, programs, redo=(), **arguments)
        else:
            self.plan.launch(
                kernel, min(programs, _REDOING_PROGRAMS), redo=(self.doubt, *encode([programs])), **arguments
            )

    def any_flag(self, flags: Tensor) -> Tensor:
        """Reduce the programs' fallback flags to one scalar, on the device."""
        flag = self.plan.empty(dtype=flags.dtype)
        self.plan.call(Tensor.amax, flags, returns=flag)
        return flag

    def _run_of(self, tensor: Tensor | None) -> int:
        """How many channels are one vector, in it and in float32 values that are laid out like it."""
        channels = self.geometry.axes[0]
        if tensor is None or not self.factorised or channels.padded_size != channels.taps or channels.before:
            return 1
        access = access_of(tensor if tensor.dim() == 5 else tensor.unsqueeze(2))
        return min(access.run, 4) if access.channels_inner else 1

    def incoming(self, dy: Tensor, statistics: Statistics) -> Incoming:
        output = new_tensor(dy.shape, dy.dtype, "meta", self.channels_last)
        dy_strides, strides = (encode(significant_strides(tensor)) for tensor in (dy, output))
        return Incoming(dy, dy_strides, strides, *statistics.per_entry[:2])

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
        """`others` are the launch's tensors beside the operands. `channels_inner` is for x and for y.

        So is `vectors`, which has the tensor if a tile's columns are its neighbouring channels.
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
        layer = CompiledLayer(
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
            x_access=Access(channels_inner[0], self._run_of(vectors[0])),
            y_access=Access(channels_inner[1], self._run_of(vectors[1]) if self.channels_last else 1),
            block_rows=config.block_rows,
            block_instances=config.block_instances,
            block_taps=config.block_taps,
            index=index_dtype(self.input, tables.anchors, *others, counts=counts),
        )
        shape, positions = encode(geometry.input_shape), encode(geometry.positions)
        return {
            "operands": Operands(self.input, shape, encode(significant_strides(self.input)), positions),
            "tables": tables,
            "outside": formula.outside,
            "LAYER": layer,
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
