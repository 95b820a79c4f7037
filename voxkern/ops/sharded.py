"""The sliding-window ops on `DTensor`s. Each takes the arguments of the library op of the same name."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.distributed import torch_padding
from voxkern.distributed.shards import Shards, refuse
from voxkern.distributed.strips import Reach, chunk
from voxkern.distributed.windows import Section, cut, windowed
from voxkern.geometry.activation import NO_ACTIVATION, Activation
from voxkern.geometry.coords import Coords
from voxkern.geometry.simnets import Regions
from voxkern.geometry.window import Axis
from voxkern.ops import fused
from voxkern.ops.library import coords as coord_ops
from voxkern.ops.library import interpolate as interpolate_ops
from voxkern.ops.library import mixture, pool, simnets
from voxkern.ops.library.conv import ConvSettings
from voxkern.ops.library.interpolate import InterpolationSettings
from voxkern.portable.formats import accumulator_dtype


def _put(values: Any, at: int, value: Any) -> list[Any]:
    return [*values[:at], value, *values[at + 1 :]]


def _padded(settings: Any, at: int, sides: tuple[int, int]) -> Any:
    return settings._replace(padding=[*settings.padding[: 2 * at], *sides, *settings.padding[2 * at + 2 :]])


@_torch.never_compiled
def convolve(
    parts: list[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    residual: Tensor | None,
    activation: Activation,
    settings: ConvSettings,
) -> Tensor:
    shards = Shards(*parts, history, residual)
    torch_padding.keep_shards()  # The model may have been patched before DTensor was imported.
    at, volumes = shards.dim - 2, parts if history is None else [*parts, history]
    weight, bias = shards.parameters(weight, bias)
    if settings.upsample and settings.upsample[at] > 1:  # a shard's first window may start within the repeats
        volumes = [_repeated(volume, at, settings.upsample[at], settings) for volume in volumes]
        settings = settings._replace(upsample=_put(settings.upsample, at, 1))
    geometry = settings.geometry(volumes[0].shape, weight.shape, 0 if history is None else history.shape[2])
    axis, modes = geometry.axes[at], geometry.padding_modes
    reach = Reach.transposed(axis) if settings.transposed else Reach.sliding(axis, modes[at])
    local = geometry.with_axes(geometry.axes, _put(modes, at, "zeros"))
    names = "padding_mode", "time_padding_mode", "height_padding_mode"
    settings = settings._replace(**{name: getattr(local, name) for name in names})
    addend, own_outputs = shards.local(residual), chunk(reach.output_size, shards.rank, shards.ranks)

    def run(section: Section) -> Tensor:
        inputs, held, outputs, sides = section
        if settings.transposed:
            before = outputs.start + axis.before - held.start * axis.stride
            sides = before, (len(held) - 1) * axis.stride + axis.span - before - len(outputs)
        cache = None if history is None else inputs.pop()
        added = None if addend is None else cut(addend, shards.dim, own_outputs, outputs)
        return fused.convolve(inputs, weight, bias, cache, added, activation, _padded(settings, at, sides))

    local_output = windowed(shards, volumes, reach, run)
    output = shards.joined(local_output, reach.output_size, settings.channels_last, volumes)
    is_saved = activation.saves_output and output.requires_grad and not torch.compiler.is_compiling()
    return _MustNotChange.apply(output) if is_saved else output


class _MustNotChange(torch.autograd.Function):
    """Makes autograd notice an in-place change to a `DTensor` whose local shard the op has saved."""

    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        ctx.mark_dirty(output)  # Otherwise the result would be a view.
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        _ = ctx.saved_tensors  # This raises if it was changed.
        return gradient


def _repeated(volume: Tensor, at: int, factor: int, conv: ConvSettings) -> Tensor:
    size = volume.shape[2:]
    settings = InterpolationSettings(
        _put(size, at, factor * size[at]), [], False, False, conv.channels_last, conv.backend
    )
    return _resampled(volume, settings, [i // factor for i in range(factor * size[at])])


@_torch.never_compiled
def interpolate(input: Tensor, settings: InterpolationSettings) -> Tensor:
    return _resampled(input, settings, _source_positions(input, settings))


@_torch.never_compiled
def interpolate_argmax(input: Tensor, dtype: torch.dtype, settings: InterpolationSettings) -> Tensor:
    def labels(shard: Tensor, local: InterpolationSettings) -> Tensor:
        return interpolate_ops.interpolate_argmax(shard, dtype, local)

    return _resampled(input, settings, _source_positions(input, settings), labels)


def _source_positions(input: Tensor, settings: InterpolationSettings) -> list[Any]:
    """Interpolating a ramp of indices gives each output's position along the sharded axis."""
    at = Shards(input).dim - 2
    dtype = torch.float64 if settings.linear else accumulator_dtype(input.dtype)
    ramp = torch.arange(input.shape[2 + at], dtype=dtype, device="cpu")
    factors = settings.factors and [1.0, 1.0, settings.factors[at]]
    alone = settings._replace(size=[1, 1, settings.size[at]], factors=factors, backend="torch")
    return interpolate_ops.interpolate(ramp.view(1, 1, 1, 1, -1), alone).flatten().tolist()


def _resampled(
    input: Tensor,
    settings: InterpolationSettings,
    positions: list[Any],
    op: Callable[..., Tensor] = interpolate_ops.interpolate,
) -> Tensor:
    """Blend along the sharded axis here, and leave the other axes to `op`."""
    shards = Shards(input)
    dim, size = shards.dim, input.shape[shards.dim]

    def inputs_of(outputs: range) -> range:
        return range(int(positions[outputs[0]]), min(int(positions[outputs[-1]]) + 1 + settings.linear, size))

    def run(section: Section) -> Tensor:
        (x,), held, outputs, _ = section
        sources = torch.tensor(positions[outputs.start : outputs.stop], dtype=torch.float64, device="cpu")
        index = (sources.long() - held.start).to(x.device, non_blocking=True)
        whole: Any = [slice(None)] * dim
        sampled = x[*whole, index.clamp(0, len(held) - 1)]
        if settings.linear:
            fraction = sources.frac().to(x.device, x.dtype, non_blocking=True).view(-1, *[1] * (4 - dim))
            sampled = sampled.lerp(x[*whole, (index + 1).clamp(0, len(held) - 1)], fraction)
        factors = settings.factors and _put(settings.factors, dim - 2, 1.0)
        rest = settings._replace(size=_put(settings.size, dim - 2, len(outputs)), factors=factors)
        return op(sampled, rest)

    output = windowed(shards, [input], Reach(size, len(positions), inputs_of), run)
    return shards.joined(output, len(positions), settings.channels_last)


@_torch.never_compiled
def max_pool(input: Tensor, argmax_dtype: Any, settings: Any) -> tuple[Tensor, Any]:
    return _pooled(input, settings, lambda x, local: pool.max_pool(x, argmax_dtype, local)[0]), None


@_torch.never_compiled
def avg_pool(input: Tensor, settings: Any) -> Tensor:
    return _pooled(input, settings, pool.avg_pool)


def _pooled(input: Tensor, settings: Any, op: Any) -> Tensor:
    shards, geometry = Shards(input), settings.geometry(input.shape)
    at = shards.dim - 2
    axis = geometry.axes[at]
    reach = Reach.sliding(axis)._replace(output_size=geometry.output_shape[shards.dim])

    def run(section: Section) -> Tensor:
        (x,), held, outputs, (before, after) = section
        if held.stop == axis.size:  # `ceil_mode`'s overhang is not padding, which an average may count
            after = min(after, axis.after)
        y = op(x, _padded(settings, at, (before, after)))
        return cut(y, shards.dim, range(outputs.start, outputs.start + y.shape[shards.dim]), outputs)

    return shards.joined(windowed(shards, [input], reach, run), reach.output_size, settings.channels_last)


@_torch.never_compiled
def add_coords(
    input: Tensor, extent: Tensor | None, coords: Coords, channels_last: bool, backend: str
) -> Tensor:
    def op(section: Section, ends: Tensor | None) -> Tensor:
        return coord_ops.add_coords(section.inputs[0], ends, coords, channels_last, backend)

    shards = Shards(input)
    axis = Axis(input.shape[shards.dim], 1, 1, 1, 0, 0)
    return _with_coords(shards, input, extent, coords, axis, op, channels_last)


@_torch.never_compiled
def coord_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    extent: Tensor | None,
    coords: Coords,
    settings: ConvSettings,
) -> Tensor:
    shards, geometry = Shards(input), settings.geometry(input.shape, weight.shape)
    at = shards.dim - 2
    if geometry.padding_modes[at] != "zeros":  # Copied padding has coordinates that are not affine.
        widened = add_coords(input, extent, coords, settings.channels_last, settings.backend)
        return convolve([widened], weight, bias, None, None, NO_ACTIVATION, settings)
    weight, bias = shards.parameters(weight, bias)

    def op(section: Section, ends: Tensor | None) -> Tensor:
        local = _padded(settings, at, section.padding)
        return coord_ops.coord_conv(section.inputs[0], weight, bias, ends, coords, local)

    return _with_coords(shards, input, extent, coords, geometry.axes[at], op, settings.channels_last, [input])


def _with_coords(
    shards: Shards,
    input: Tensor,
    extent: Any,
    coords: Coords,
    axis: Axis,
    op: Any,
    channels_last: bool,
    saved: Sequence[Tensor] = (),
) -> Tensor:
    """Run `op` on each section of the shard, with the part of the extent that the section covers."""
    if extent is None:
        extent = torch.arange(-1, 2, 2, dtype=accumulator_dtype(input.dtype), device=input.device)
        extent = extent.expand(1, coords.rank, 2)
    (extent,) = shards.parameters(extent)
    extent = extent if len(extent) == 1 else shards.samples(extent)

    def run(section: Section) -> Any:
        ends, (first, last) = extent.clone(), extent[:, shards.dim - 5].unbind(1)
        for side, index in enumerate((section.entries[0], section.entries[-1])):
            fraction = index / (axis.size - 1) if axis.size > 1 else 0.5
            ends[:, shards.dim - 5, side] = first.lerp(last, fraction)
        return op(section, ends)

    output = windowed(shards, [input], Reach.sliding(axis), run)
    return shards.joined(output, axis.output_size, channels_last, saved)


@_torch.never_compiled
def simnet(input: Tensor, anchors: Tensor, gains: Tensor, settings: simnets.PatchSettings) -> tuple[Tensor]:
    shards = Shards(input)
    at, geometry = shards.dim - 1, settings.geometry(input, anchors)
    region, periodic = _one_region(settings.region, settings.periodic, at, geometry.positions[at], shards)
    settings = settings._replace(region=region, periodic=periodic)
    anchors, gains = shards.parameters(anchors, gains)
    y = _patches(shards, input, anchors, settings, lambda x, own: simnets.simnet(x, anchors, gains, own)[0])
    return (y,)


@_torch.never_compiled
def similarity_mex(
    operands: mixture.MixtureOperands, mixing: mixture.Mixing, settings: simnets.PatchSettings
) -> Tensor:
    (input, templates, *_), shards = operands, Shards(operands.input)
    at, geometry = shards.dim - 1, settings.geometry(input, templates)
    region, periodic = _one_region(mixing.mex_region, mixing.mex_periodic, at, geometry.positions[at], shards)
    mixing = mixing._replace(mex_region=region, mex_periodic=periodic)
    tables = shards.parameters(*operands[1:])

    def op(x: Tensor, local: simnets.PatchSettings) -> Tensor:
        return mixture.similarity_mex(mixture.MixtureOperands(x, *tables), mixing, local)

    return _patches(shards, input, templates, settings, op)


def _one_region(
    region: list[int], periodic: list[bool], at: int, length: int, shards: Shards
) -> tuple[Any, Any]:
    """Restate the sharded axis's single region so that it holds for a section of any length."""
    if Regions(region[at], periodic[at]).groups(length) == 1:
        return _put(region, at, 1), _put(periodic, at, True)
    if shards.ranks > 1:
        refuse("a MEX whose offsets differ along the sharded axis: give that axis one region")
    return region, periodic


def _patches(
    shards: Shards, input: Tensor, anchors: Tensor, settings: simnets.PatchSettings, op: Any
) -> Tensor:
    at = shards.dim - 1
    reach = Reach.sliding(settings.geometry(input, anchors).axes[at])
    if not any(settings.padding):  # A NaN standing in for a halo would spread to the gradients.
        settings = settings._replace(outside=0.0)
    y = windowed(shards, [input], reach, lambda part: op(part.inputs[0], _padded(settings, at, part.padding)))
    return shards.joined(y, reach.output_size, settings.channels_last, [input])
