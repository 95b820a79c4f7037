"""Where an output lies along one axis of the input, in torch's arithmetic.

The forward pass and the gradient take their weights from one function, so each is the other's transpose.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from voxkern.geometry.interpolate import ScaledAxis


class AxisScale(NamedTuple):
    """One axis's scale and last indices, as floats in a kernel."""

    scale: tl.tensor
    inverse: tl.tensor
    last_input: tl.tensor
    last_output: tl.tensor


def encode_scales(axis: ScaledAxis) -> tuple[Any, ...]:
    """Split the scale and its inverse into three terms each, since Triton passes a float as float32."""
    parts: list[float] = []
    for value in axis.scale, 1 / axis.scale if axis.scale else axis.output_size:
        for _ in range(3):
            parts.append(float(np.float32(value)))
            value -= parts[-1]
    return tuple(parts)


@triton.jit
def axis_scale(
    parts: tl.tuple, source_size: tl.tensor, result_size: tl.tensor, MAP: tl.constexpr
) -> AxisScale:
    scale, inverse = parts[0].to(MAP.real), parts[3].to(MAP.real)
    if MAP.real == tl.float64:
        scale = scale + parts[1].to(MAP.real) + parts[2].to(MAP.real)
        inverse = inverse + parts[4].to(MAP.real) + parts[5].to(MAP.real)
    inputs, outputs = (result_size, source_size) if MAP.is_gradient else (source_size, result_size)
    return AxisScale(scale, inverse, (inputs - 1).to(MAP.real), (outputs - 1).to(MAP.real))


@triton.jit
def _position(output: tl.tensor, axis: AxisScale, MAP: tl.constexpr) -> tl.tensor:
    if MAP.centred:
        position = tl.maximum((output + 0.5) * axis.scale - 0.5, 0.0)
    elif MAP.linear:
        position = output * axis.scale
    else:
        position = tl.floor(output * axis.scale)
    return tl.minimum(position, axis.last_input)


@triton.jit
def weight_of(result: tl.tensor, source: tl.tensor, axis: AxisScale, MAP: tl.constexpr) -> tl.tensor:
    """Return the source's weight in the result, which is <= 0 if it is unused. Both indices are floats."""
    output, input = (source, result) if MAP.is_gradient else (result, source)
    return 1.0 - tl.abs(_position(output, axis, MAP) - input)


@triton.jit
def sources_of(index: tl.tensor, axis: AxisScale, COPIED: tl.constexpr, MAP: tl.constexpr) -> tl.tuple:
    """Return each result's first source, and a source count that covers all of this program's results."""
    result = index.to(MAP.real)
    if COPIED:
        first, count = index, 1
    elif not MAP.is_gradient:
        first, count = _position(result, axis, MAP).to(MAP.index), 1 + MAP.linear
    else:
        HALF: tl.constexpr = 0.5 if MAP.centred else 0.0
        # The inverse rounds differently from the positions, so widen the range and then trim it.
        margin = (result + 2.0) * axis.inverse * MAP.rounding
        low = tl.ceil((result + (HALF - MAP.linear)) * axis.inverse - HALF - margin)
        high = tl.floor((result + (HALF + 1.0)) * axis.inverse - HALF + margin)
        low, high = tl.maximum(low, 0.0), tl.minimum(high, axis.last_output)
        low = tl.where(weight_of(result, low, axis, MAP) > 0, low, low + 1.0)
        high = tl.where(weight_of(result, high, axis, MAP) > 0, high, high - 1.0)
        first, count = low.to(MAP.index), tl.max((high - low).to(MAP.index)) + 1
    return first, count
