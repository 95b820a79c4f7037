"""SimNets geometry: patches that slide over (channel, [d,] h, w), and the regions that share offsets.

Similarity is the special case with one region and a patch that spans the channels. `rank` is 2 for images
and 3 for volumes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from voxkern._errors import ArgumentError
from voxkern.geometry import arguments
from voxkern.geometry.window import Axis, ceil_div

SPATIAL_NAMES = {2: "h, w", 3: "d, h, w"}
_AXIS_NAMES = ("the depth", "the height", "the width")


class Regions(NamedTuple):
    """Groups of output positions on one axis: `a` is in group `a % size` if periodic, else `a // size`."""

    size: int
    periodic: bool

    def groups(self, length: int) -> int:
        return self.size if self.periodic else ceil_div(length, self.size)

    def members(self, length: int) -> int:
        """Return the number of positions in the largest group."""
        return ceil_div(length, self.size) if self.periodic else self.size

    @property
    def steps(self) -> tuple[int, int]:
        """The distance in positions between consecutive groups, and between consecutive members of one."""
        return (1, self.size) if self.periodic else (self.size, 1)

    def runs(self, length: int) -> list[tuple[range, range]]:
        """Return (groups, members) ranges for each group size that occurs. There are at most two."""
        whole, rest = divmod(length, self.size)
        if self.periodic:
            runs = [(range(rest), range(whole + 1)), (range(rest, self.size), range(whole))]
        else:
            runs = [(range(whole), range(self.size)), (range(whole, whole + 1), range(rest))]
        return [(groups, members) for groups, members in runs if groups and members]


_ONE_GROUP = Regions(1, periodic=True)
_GROUP_PER_POSITION = Regions(1, periodic=False)


class PatchGeometry(NamedTuple):
    batch: int
    instances: int
    axes: tuple[Axis, ...]
    regions: tuple[Regions, ...]

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.batch, *[axis.size for axis in self.axes])

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple([axis.output_size for axis in self.axes])

    @property
    def output_shape(self) -> tuple[int, ...]:
        channels, *spatial = self.positions
        return self.batch, self.instances * channels, *spatial

    @property
    def groups(self) -> list[int]:
        return [regions.groups(length) for regions, length in zip(self.regions, self.positions, strict=True)]

    @property
    def region_count(self) -> int:
        return math.prod(self.groups)

    @property
    def anchors_shape(self) -> tuple[int, ...]:
        """The shape of MEX's offsets, or of the templates with a leading unit axis."""
        return (self.region_count, self.instances, *[axis.taps for axis in self.axes])

    @property
    def taps(self) -> int:
        return math.prod([axis.taps for axis in self.axes])

    @property
    def cells(self) -> tuple[int, ...]:
        """The number of stride-long input blocks per axis. Block p starts where position p's patch does."""
        return tuple(ceil_div(axis.before + axis.size, axis.stride) for axis in self.axes)

    def region_rows(self, lengths: Sequence[int]) -> int:
        """Count the (sample, position) pairs in the largest region of a grid of positions or of `cells`."""
        return self.batch * math.prod(map(Regions.members, self.regions, lengths))


def mex_geometry(
    input_shape: Sequence[int],
    num_instances: int,
    blocks: Sequence[int],
    padding: Sequence[int],
    strides: Sequence[int],
    round_down: bool,
    unshared: bool,
    region: int | Sequence[int],
) -> PatchGeometry:
    """Validate a user's arguments. `region` is the unshared or the shared region size, as `unshared` says."""
    batch, sizes, rank = input_shape[0], input_shape[1:], len(input_shape) - 2
    instances = arguments.positive_integer("num_instances", num_instances)
    taps, steps = expand("blocks", blocks, sizes), expand("strides", strides, sizes)
    axes = _axes(sizes, taps, steps, mex_padding(padding, rank), round_down)
    name = "unshared_offset_region" if unshared else "shared_offset_region"
    regions = [
        _regions(size, axis.output_size, unshared)
        for size, axis in zip(region_sizes(name, region, rank), axes, strict=True)
    ]
    return PatchGeometry(batch, instances, axes, tuple(regions))


def similarity_geometry(
    input_shape: Sequence[int],
    templates_shape: Sequence[int],
    strides: int | Sequence[int],
    padding: int | Sequence[int],
) -> PatchGeometry:
    sizes, rank = input_shape[1:], len(input_shape) - 2
    if templates_shape[1] != sizes[0]:
        raise ArgumentError(
            f"input must have {templates_shape[1]} channels for templates of shape "
            f"{tuple(templates_shape)}, but has {sizes[0]}"
        )
    steps, sides = spatial("strides", strides, rank, 1), spatial("padding", padding, rank, 0)
    axes = _axes(sizes, templates_shape[1:], (1, *steps), (0, *sides), round_down=True)
    regions = (_GROUP_PER_POSITION, *[_ONE_GROUP] * rank)
    return PatchGeometry(input_shape[0], templates_shape[0], axes, regions)


def spatial(name: str, value: int | Sequence[int], rank: int, minimum: int) -> tuple[int, ...]:
    entries = arguments.integers(name, value, minimum, arguments.WINDOW_BITS)
    if len(entries) not in (1, rank):
        raise ArgumentError(f"{name} must be an int or ({SPATIAL_NAMES[rank]}), but got {value!r}")
    return entries * (rank // len(entries))


def expand(name: str, value: Sequence[int], sizes: Sequence[int]) -> tuple[int, ...]:
    """Expand (h, w) to (-1, h, w) and (n,) to (n, n, n), then replace each -1 by the input's size."""
    entries = _with_channels(name, value, len(sizes) - 1, channel=-1, minimum=-1)
    if 0 in entries:
        raise ArgumentError(f"each entry of {name} must be positive or -1, but got {value!r}")
    return tuple([size if entry == -1 else entry for entry, size in zip(entries, sizes, strict=True)])


def mex_padding(padding: Sequence[int], rank: int) -> tuple[int, ...]:
    return _with_channels("padding", padding, rank, channel=0, minimum=0)


def region_sizes(name: str, value: int | Sequence[int], rank: int) -> tuple[int, ...]:
    entries = arguments.integers(name, value)
    if len(entries) not in (1, 1 + rank) or 0 in entries:
        raise ArgumentError(
            f"{name} must be (size,) or (c, {SPATIAL_NAMES[rank]}), each positive or -1, but got {value!r}"
        )
    return entries if len(entries) > 1 else (-1, *entries * rank)


def _with_channels(name: str, value: Sequence[int], rank: int, channel: int, minimum: int) -> tuple[int, ...]:
    entries, names = arguments.integers(name, value, minimum, arguments.WINDOW_BITS), SPATIAL_NAMES[rank]
    # A bare int is refused: it would be unclear whether it covers the channels.
    if len(entries) not in (1, rank, 1 + rank) or not arguments.is_sequence(value):
        raise ArgumentError(f"{name} must be (c, {names}) or ({names}), or [n] for all, but got {value!r}")
    return (channel, *entries) if len(entries) == rank else entries * ((1 + rank) // len(entries))


def _axes(
    sizes: Sequence[int],
    taps: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    round_down: bool,
) -> tuple[Axis, ...]:
    axes = []
    for index, label in enumerate(("the channel axis", *_AXIS_NAMES[1 - len(sizes) :])):
        size, block, stride, side = sizes[index], taps[index], strides[index], padding[index]
        if size == 0:
            raise ArgumentError(f"input may be empty only in its batch, but {label} has size 0")
        if block > (size + 2 * side if index else size):
            raise ArgumentError(
                f"blocks must fit in the input, but on {label} a block spans {block} and input "
                f"has {size}" + (f", with padding {side}" if index else "")
            )
        axis = Axis(size, block, stride, 1, side, side if round_down else side + stride - 1)
        if axis.output_size == 1 and stride < block:
            # With one output a longer stride changes nothing, and dgrad then sees the patch as one block.
            axis = Axis(size, block, block, 1, side, side)
        axes.append(axis)
    arguments.check_growth("padding" if round_down else "padding and strides", axes, sizes)
    return tuple(axes)


def _regions(size: int, length: int, unshared: bool) -> Regions:
    """Return the regions in a canonical form that omits `length`, since kernels are specialised on them."""
    if length == 1:
        return _GROUP_PER_POSITION
    if size < 0 or size >= length:
        return _GROUP_PER_POSITION if unshared else _ONE_GROUP
    return Regions(size, periodic=unshared)
