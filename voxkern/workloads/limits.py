"""Size limits for a user's layer. Beyond them, a command would seem to hang, or run out of memory."""

import math
from collections.abc import Sequence

from voxkern._errors import ArgumentError
from voxkern.workloads.conv import ConvLayer
from voxkern.workloads.interpolate import InterpolationLayer
from voxkern.workloads.norm import NormLayer
from voxkern.workloads.pool import PoolLayer
from voxkern.workloads.simnets import PatchLayer

_MAX_ELEMENTS = 2**40  # More than any GPU holds.
_MAX_CHANNELS = 2**20
_MAX_LENGTH = 2**20
_MAX_TAPS = 2**24
_MAX_PHASES = 2**15  # the input gradient launches a kernel for each
_MAX_AXIS_PHASES = 2**12  # a kernel unrolls these

# The reference keeps about ten float64 copies of its tensors, and its loops run in Python.
_MAX_CHECKED_ELEMENTS = 2**27
_MAX_CHECKED_STEPS = 2**17
_MAX_CHECKED_WORK = 2**36


def check_span(kernel: Sequence[int], dilation: Sequence[int]) -> None:
    spans = ((taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True))
    _at_most(_MAX_LENGTH, "the span of kernel and dilation", *spans, *dilation)


def check_layer(layer: ConvLayer | PatchLayer | PoolLayer) -> None:
    geometry = layer.geometry
    _, taps, strides, _, before, after = zip(*geometry.axes, strict=True)
    _at_most(_MAX_LENGTH, "a stride", *strides)
    _at_most(_MAX_LENGTH, "a padding", *before, *after)
    _at_most(_MAX_TAPS, "the number of taps", geometry.taps)
    _at_most(_MAX_CHANNELS, "the number of input channels", layer.input[1])
    if isinstance(layer, ConvLayer):
        _at_most(_MAX_CHANNELS, "out_channels", layer.filters)
        phases = list(map(min, taps, strides))
        _at_most(_MAX_AXIS_PHASES, "the smaller of kernel and stride", *phases)
        _at_most(_MAX_PHASES, "the number of taps within one stride", math.prod(phases))
    elif isinstance(layer, PatchLayer):
        _at_most(_MAX_CHANNELS, "num_instances", layer.num_instances)
    else:
        _at_most(_MAX_ELEMENTS, "divisor_override", abs(layer.divisor_override or 0))
    check_shapes(layer.shapes)


def check_shapes(shapes: Sequence[Sequence[int]]) -> None:
    for shape in shapes:
        _at_most(_MAX_ELEMENTS, f"the number of elements in a tensor of {list(shape)}", math.prod(shape))


def check_norm(layer: NormLayer) -> None:
    _at_most(_MAX_CHANNELS, "the number of input channels", layer.input[1])
    _at_most(_MAX_ELEMENTS, "the number of elements in the input", math.prod(layer.input))


def check_reference(small: ConvLayer | NormLayer | PatchLayer | PoolLayer | InterpolationLayer) -> None:
    """Check that the reference can run a layer that has already been cut down to a few windows."""
    if isinstance(small, NormLayer):  # Only its channels stay large, and `check_norm` limits those.
        return
    sizes = [math.prod(shape) for shape in small.shapes]
    if isinstance(small, InterpolationLayer):
        _at_most(_MAX_CHECKED_ELEMENTS, "the number of elements in a tensor", *sizes)
        return
    geometry = small.geometry
    padded = [axis.padded_size for axis in geometry.axes]
    if isinstance(small, PatchLayer):
        elements = max(*sizes, geometry.batch * math.prod(padded), small.terms)
    else:
        is_transposed = isinstance(small, ConvLayer) and small.geometry.transposed
        channels = (geometry.output_shape if is_transposed else small.input)[1]
        elements = max(*sizes, geometry.batch * channels * math.prod(padded))
        _at_most(_MAX_CHECKED_STEPS, "the number of taps, or a padded length", geometry.taps, *padded)
        _at_most(_MAX_CHECKED_WORK, "taps times elements", geometry.taps * elements)
    _at_most(_MAX_CHECKED_ELEMENTS, "the number of elements in a tensor", elements)
    _at_most(_MAX_CHECKED_STEPS, "the number of output positions", math.prod(geometry.output_shape[2:]))


def _at_most(limit: int, name: str, *values: int) -> None:
    if (value := max(values)) > limit:
        shown = f"{value:,}" if value < 2**64 else "more than 2^64"
        raise ArgumentError(f"{name} must be at most 2^{limit.bit_length() - 1}, but is {shown}")
