"""Where an output lies along one axis of the input, in torch's arithmetic.

The forward pass and the gradient take their weights from one function, so each is the other's transpose.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from voxkern.geometry.interpolate import ScaledAxis


class Ruler(NamedTuple):
    """One axis, as a kernel holds it."""

    scale: tl.tensor
    inverse: tl.tensor
    last_input: tl.tensor
    last_output: tl.tensor


def encode_scales(axis: ScaledAxis) -> tuple[Any, ...]:
    """The scale and its inverse. Triton passes a float as float32, so each is a sum of three."""
    parts: list[float] = []
    for value in axis.scale, 1 / axis.scale if axis.scale else axis.output_size:
        for _ in range(3):
            parts.append(float(np.float32(value)))
            value -= parts[-1]
    return tuple(parts)


@triton.jit
def ruler_of(parts: tl.tuple, source_size: tl.tensor, result_size: tl.tensor, MAP: tl.constexpr) -> Ruler:
    scale, inverse = parts[0].to(MAP.real), parts[3].to(MAP.real)
    if MAP.real == tl.float64:
        scale = scale + parts[1].to(MAP.real) + parts[2].to(MAP.real)
        inverse = inverse + parts[4].to(MAP.real) + parts[5].to(MAP.real)
    inputs, outputs = (result_size, source_size) if MAP.is_gradient else (source_size, result_size)
    return Ruler(scale, inverse, (inputs - 1).to(MAP.real), (outputs - 1).to(MAP.real))


@triton.jit
def _position(output: tl.tensor, ruler: Ruler, MAP: tl.constexpr) -> tl.tensor:
    if MAP.centred:
        position = tl.maximum((output + 0.5) * ruler.scale - 0.5, 0.0)
    elif MAP.linear:
        position = output * ruler.scale
    else:
        position = tl.floor(output * ruler.scale)
    return tl.minimum(position, ruler.last_input)


@triton.jit
def weight_of(result: tl.tensor, source: tl.tensor, ruler: Ruler, MAP: tl.constexpr) -> tl.tensor:
    """It is not positive where the two do not meet. Both indices are reals."""
    output, input = (source, result) if MAP.is_gradient else (result, source)
    return 1.0 - tl.abs(_position(output, ruler, MAP) - input)


@triton.jit
def sources_of(index: tl.tensor, ruler: Ruler, COPIED: tl.constexpr, MAP: tl.constexpr) -> tl.tuple:
    """The first source that each result may meet, and a count that serves all of this program's results."""
    result = index.to(MAP.real)
    if COPIED:
        first, count = index, 1
    elif not MAP.is_gradient:
        first, count = _position(result, ruler, MAP).to(MAP.index), 1 + MAP.linear
    else:
        HALF: tl.constexpr = 0.5 if MAP.centred else 0.0
        # The inverse rounds otherwise than the positions do, so the range is widened and then trimmed.
        margin = (result + 2.0) * ruler.inverse * MAP.rounding
        low = tl.ceil((result + (HALF - MAP.linear)) * ruler.inverse - HALF - margin)
        high = tl.floor((result + (HALF + 1.0)) * ruler.inverse - HALF + margin)
        low, high = tl.maximum(low, 0.0), tl.minimum(high, ruler.last_output)
        low = tl.where(weight_of(result, low, ruler, MAP) > 0, low, low + 1.0)
        high = tl.where(weight_of(result, high, ruler, MAP) > 0, high, high - 1.0)
        first, count = low.to(MAP.index), tl.max((high - low).to(MAP.index)) + 1
    return first, count
