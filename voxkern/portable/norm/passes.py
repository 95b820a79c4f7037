"""The norms' torch fallback, one block at a time. `kernels/norm/backward.py` gives the formulas."""

import torch
from torch import Tensor

from voxkern.geometry.norm import NormGeometry
from voxkern.portable.activation import activate, activation_gradient
from voxkern.portable.formats import accumulator_dtype, new_like
from voxkern.portable.norm import native
from voxkern.portable.norm.blocks import Block, CacheBlocks
from voxkern.portable.norm.formulas import NormOperands, inverse_deviation, zero_below_floor
from voxkern.portable.norm.moments import for_channels, pooled

_NEAR_ZERO = 3  # standard deviations: a mean this close to zero costs no precision, so it is not subtracted


def forward(operands: NormOperands, geometry: NormGeometry, channels_last: bool) -> tuple[Tensor, Tensor]:
    """Return the output and the pooled moments."""
    if native.takes(operands.input, geometry):
        return native.forward(operands, geometry, channels_last)
    norm = _Norm(operands, geometry, channels_last)
    output = new_like(operands.input, geometry.shape, channels_last)
    result = norm.blocks.view(output)
    for block in norm.blocks:
        out = block.destination(result, block.scratch[0])
        summed = norm.summed(norm.centred(block, out)[0], block, out, block.scratch[1])
        block.write(result, activate(summed, geometry.activation, norm.slopes, inplace=True))
    return output, norm.moments.clone()


def backward(
    grad_output: Tensor,
    operands: NormOperands,
    geometry: NormGeometry,
    channels_last: bool,
    wanted: tuple[bool, ...],
) -> list[Tensor | None]:
    """Return the gradients of the input, weight, bias, slopes and residual. Only `wanted` ones are valid."""
    if native.takes(operands.input, geometry):
        return native.backward(grad_output, operands, geometry, channels_last, wanted)
    norm = _Norm(operands, geometry, channels_last)
    blocks, sums = norm.blocks, norm.blocks.new_sums(3)
    volumes = [new_like(operands.input, geometry.shape, channels_last) if on else None for on in wanted[::4]]
    dx, kept = (None if volume is None else blocks.view(volume) for volume in volumes)
    dy = blocks.view(grad_output)
    runs_twice = dx is not None and geometry.kind in ("group", "batch")
    if kept is None and runs_twice and geometry.activation.name != "none" and dy.dtype == sums.dtype:
        kept = dx  # dx holds g until the second loop over the blocks.
    for block in blocks:
        centred, squares = norm.centred(block, block.scratch[0])
        gradient = norm.before_activation(dy, centred, block, kept, sums if wanted[3] else None)
        blocks.add_up(gradient, sums, block, 0)
        blocks.add_up(products := torch.mul(gradient, centred, out=block.scratch[1]), sums, block, 1)
        if dx is not None and not runs_twice:
            along = None if squares is None else products.mul_(norm.scale).mean(1, keepdim=True)
            result = torch.mul(gradient, norm.scale, out=block.destination(dx, products))
            if squares is not None and along is not None:
                result.addcmul_(centred, zero_below_floor(along, squares, geometry), value=-1)
                result.mul_(inverse_deviation(squares, geometry))
            block.write(dx, result)
    dbias, dweight, dslopes = blocks.reduce(sums)
    dweight = (dweight - norm.offset * dbias) * norm.rstd
    if dx is not None and runs_twice:
        norm.through_statistics(dy, kept, dx, torch.stack([dbias, dweight]))
    slopes = None if operands.slopes is None else dslopes.sum(0).sum_to_size(operands.slopes.shape)
    return [volumes[0], dweight.sum(0), dbias.sum(0), slopes, volumes[1]]


def _moments_of(blocks: CacheBlocks, geometry: NormGeometry) -> Tensor:
    """Compute moments from sums about zero, then again about the means if that may have lost precision."""
    count = geometry.set_size * geometry.groups // geometry.channels

    def about(centre: Tensor | None) -> Tensor:
        sums, spread = blocks.new_sums(2), None if centre is None else blocks.spread(centre)
        for block in blocks:
            off = block.read(blocks.input, spare := block.scratch[0])
            off = off if spread is None else torch.sub(off, spread[block.sets], out=spare)
            blocks.add_up(off, sums, block, 0)
            blocks.add_up(torch.mul(off, off, out=spare), sums, block, 1)
        shift, squares = blocks.reduce(sums) / count
        variance = squares.addcmul_(shift, shift, value=-1).clamp_(min=0)
        return pooled(torch.stack([shift if centre is None else centre + shift, variance], 2), geometry)

    first = about(None)
    return first if _is_near_zero(first) else about(for_channels(first[..., 0], geometry))


def _is_near_zero(moments: Tensor) -> bool:
    """Whether every mean is near zero. False if the squares overflowed, or if checking would sync a GPU."""
    mean, variance = moments.unbind(2)
    return moments.is_cpu and bool((mean * mean - _NEAR_ZERO**2 * variance).nan_to_num_(1, 1, 1).max() <= 0)


class _Norm:
    """The per-block computations that the forward and backward passes share."""

    def __init__(self, operands: NormOperands, geometry: NormGeometry, channels_last: bool) -> None:
        input, moments, weight, bias, slopes, residual = operands
        self._geometry = geometry
        self.blocks = blocks = CacheBlocks(input, geometry, channels_last)
        self._residual = None if residual is None else blocks.view(residual)
        self._centre = None
        # `offset` is the part of the mean that `centred` does not subtract. It and `rstd` are [N or 1, C].
        self.offset = input.new_zeros(1, geometry.channels, dtype=accumulator_dtype(input.dtype))
        if geometry.kind == "rms":
            self.moments, self.rstd = self.offset.new_empty(0), self.offset + 1
        else:
            self.moments = _moments_of(blocks, geometry) if moments is None else pooled(moments, geometry)
            mean, variance = for_channels(self.moments, geometry).unbind(2)
            self.rstd = (variance + geometry.eps).rsqrt_()
            if _is_near_zero(self.moments):
                self.offset = mean
            else:
                self._centre = blocks.spread(mean)
        self._weight = 1 if weight is None else weight
        scale = self.rstd * self._weight
        self.scale = blocks.spread(scale)
        self._shift = blocks.spread((0 if bias is None else bias) - self.offset * scale)
        self.slopes = None if slopes is None else blocks.spread(slopes.expand(1, geometry.channels)).flatten()

    def centred(self, block: Block, out: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return x - mean + offset. For an RMS norm, return x / rms and the mean squares."""
        x = block.read(self.blocks.input, out)
        if self._geometry.kind != "rms":
            return x if self._centre is None else torch.sub(x, self._centre[block.sets], out=out), None
        squares = torch.mul(x, x, out=block.scratch[1]).mean(1, keepdim=True)
        return torch.mul(x, inverse_deviation(squares, self._geometry), out=out), squares

    def summed(self, centred: Tensor, block: Block, out: Tensor, spare: Tensor) -> Tensor:
        self.blocks.affine(centred, self.scale[block.sets], self._shift[block.sets], out)
        return out if self._residual is None else out.add_(block.read(self._residual, spare))

    def before_activation(
        self,
        dy: Tensor,
        centred: Tensor,
        block: Block,
        kept: Tensor | None = None,
        sums: Tensor | None = None,
    ) -> Tensor:
        """Return g, and also write it to `kept`. Accumulate the slopes' gradient in `sums`, if given."""
        _, spare, other = block.scratch
        if self._geometry.activation.name == "none":
            gradient = block.read(dy, other)
        else:
            summed, gradient = self.summed(centred, block, spare, other), block.read(dy, other)
            if sums is not None:
                self.blocks.add_up(summed.clamp(max=0).mul_(gradient), sums, block, 2)
            out = block.destination(kept, other)
            gradient = activation_gradient(gradient, summed, self._geometry.activation, self.slopes, out)
        if kept is not None:
            block.write(kept, gradient)
        return gradient

    def through_statistics(self, dy: Tensor, kept: Tensor | None, dx: Tensor, sums: Tensor) -> None:
        """Fill `dx` from each channel's sums of g and g * n. g is read from `kept`, or else recomputed."""
        geometry, blocks = self._geometry, self.blocks
        weighted = (sums * self._weight).view(2, -1, geometry.groups, geometry.channels // geometry.groups)
        set_sums = weighted.sum(3, keepdim=True).expand_as(weighted).reshape(sums.shape)
        intercept, slope = set_sums * (self.rstd / -geometry.set_size)
        slope *= self.rstd
        intercept, slope = blocks.spread(intercept - self.offset * slope), blocks.spread(slope)
        for block in blocks:
            centred, spare = self.centred(block, block.scratch[0])[0], block.scratch[1]
            gradient = self.before_activation(dy, centred, block) if kept is None else block.read(kept, spare)
            out = block.destination(dx, spare)
            result = blocks.affine(gradient, self.scale[block.sets], intercept[block.sets], out)
            block.write(dx, result.addcmul_(centred, slope[block.sets]))
