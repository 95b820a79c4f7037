"""The torch path of the norms, a block at a time. `kernels/norm/backward.py` gives the formulas."""

import torch
from torch import Tensor

from voxkern.geometry.norm import NormGeometry
from voxkern.portable.activation import activate, activation_gradient
from voxkern.portable.formats import accumulator_dtype, new_like
from voxkern.portable.norm import native
from voxkern.portable.norm.blocks import Block, Blocks
from voxkern.portable.norm.formulas import NormOperands, inverse_deviation, zero_below_floor
from voxkern.portable.norm.moments import for_channels, pooled

_NEAR_ZERO = 3  # standard deviations. A mean within these costs no digits, so no pass takes it off


def forward(operands: NormOperands, geometry: NormGeometry, channels_last: bool) -> tuple[Tensor, Tensor]:
    """The output, and the pooled moments."""
    if native.takes(operands.input, geometry):
        return native.forward(operands, geometry, channels_last)
    norm, output = (
        _Norm(operands, geometry, channels_last),
        new_like(operands.input, geometry.shape, channels_last),
    )
    result = norm.blocks.view(output)
    for block in norm.blocks:
        room = block.room_in(result, block.scratch[0])
        found = norm.summed(norm.centred(block, room)[0], block, room, block.scratch[1])
        block.write(result, activate(found, geometry.activation, norm.slopes, inplace=True))
    return output, norm.moments.clone()


def backward(
    grad_output: Tensor,
    operands: NormOperands,
    geometry: NormGeometry,
    channels_last: bool,
    wanted: tuple[bool, ...],
) -> list[Tensor | None]:
    """The gradients of the input, the weight, the bias, the slopes and the residual, if they are `wanted`."""
    if native.takes(operands.input, geometry):
        return native.backward(grad_output, operands, geometry, channels_last, wanted)
    norm = _Norm(operands, geometry, channels_last)
    blocks, sums = norm.blocks, norm.blocks.new_sums(3)
    volumes = [
        new_like(operands.input, geometry.shape, channels_last) if one else None for one in wanted[::4]
    ]
    dy, (dx, kept) = blocks.view(grad_output), (None if one is None else blocks.view(one) for one in volumes)
    runs_twice = dx is not None and geometry.kind in ("group", "batch")
    if kept is None and runs_twice and geometry.activation.name != "none" and dy.dtype == sums.dtype:
        kept = dx  # it holds g until the second walk
    for block in blocks:
        centred, squares = norm.centred(block, block.scratch[0])
        gradient = norm.before_activation(dy, centred, block, kept, sums if wanted[3] else None)
        blocks.add_up(gradient, sums, block, 0)
        blocks.add_up(products := torch.mul(gradient, centred, out=block.scratch[1]), sums, block, 1)
        if dx is not None and not runs_twice:
            along = None if squares is None else products.mul_(norm.scale).mean(1, keepdim=True)
            found = torch.mul(gradient, norm.scale, out=block.room_in(dx, products))
            if squares is not None and along is not None:
                found.addcmul_(centred, zero_below_floor(along, squares, geometry), value=-1)
                found.mul_(inverse_deviation(squares, geometry))
            block.write(dx, found)
    of_bias, of_weight, of_slopes = blocks.totals(sums)
    of_weight = (of_weight - norm.rest * of_bias) * norm.inverse
    if dx is not None and runs_twice:
        norm.through_statistics(dy, kept, dx, torch.stack([of_bias, of_weight]))
    slopes = None if operands.slopes is None else of_slopes.sum(0).sum_to_size(operands.slopes.shape)
    return [volumes[0], of_weight.sum(0), of_bias.sum(0), slopes, volumes[1]]


def _moments_of(blocks: Blocks, geometry: NormGeometry) -> Tensor:
    """From sums about zero, and then about the means if that may have lost digits."""
    count = geometry.set_size * geometry.groups // geometry.channels

    def about(centre: Tensor | None) -> Tensor:
        sums, spread = blocks.new_sums(2), None if centre is None else blocks.spread(centre)
        for block in blocks:
            off = block.read(blocks.input, spare := block.scratch[0])
            off = off if spread is None else torch.sub(off, spread[block.sets], out=spare)
            blocks.add_up(off, sums, block, 0)
            blocks.add_up(torch.mul(off, off, out=spare), sums, block, 1)
        shift, squares = blocks.totals(sums) / count
        variance = squares.addcmul_(shift, shift, value=-1).clamp_(min=0)
        return pooled(torch.stack([shift if centre is None else centre + shift, variance], 2), geometry)

    first = about(None)
    return first if _is_near_zero(first) else about(for_channels(first[..., 0], geometry))


def _is_near_zero(moments: Tensor) -> bool:
    """Only a CPU can say without making the host wait. Squares that overflowed are not near."""
    mean, variance = moments.unbind(2)
    return moments.is_cpu and bool((mean * mean - _NEAR_ZERO**2 * variance).nan_to_num_(1, 1, 1).max() <= 0)


class _Norm:
    """What both passes compute of a block."""

    def __init__(self, operands: NormOperands, geometry: NormGeometry, channels_last: bool) -> None:
        input, moments, weight, bias, slopes, residual = operands
        self._geometry = geometry
        self.blocks = blocks = Blocks(input, geometry, channels_last)
        self._residual = None if residual is None else blocks.view(residual)
        self._centre = None
        # `rest` is the part of the mean that `centred` leaves in. It and `inverse` are [N or 1, C].
        self.rest = input.new_zeros(1, geometry.channels, dtype=accumulator_dtype(input.dtype))
        if geometry.kind == "rms":
            self.moments, self.inverse = self.rest.new_empty(0), self.rest + 1
        else:
            self.moments = _moments_of(blocks, geometry) if moments is None else pooled(moments, geometry)
            mean, variance = for_channels(self.moments, geometry).unbind(2)
            self.inverse = (variance + geometry.eps).rsqrt_()
            if _is_near_zero(self.moments):
                self.rest = mean
            else:
                self._centre = blocks.spread(mean)
        self._weight = 1 if weight is None else weight
        scale = self.inverse * self._weight
        self.scale = blocks.spread(scale)
        self._shift = blocks.spread((0 if bias is None else bias) - self.rest * scale)
        self.slopes = None if slopes is None else blocks.spread(slopes.expand(1, geometry.channels)).flatten()

    def centred(self, block: Block, out: Tensor) -> tuple[Tensor, Tensor | None]:
        """x - mean + rest. An RMS norm gives x / rms, and the mean squares."""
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
        """g, which it also writes to `kept`. With `sums`, it adds up the slopes' gradient."""
        _, spare, other = block.scratch
        if self._geometry.activation.name == "none":
            gradient = block.read(dy, other)
        else:
            found, gradient = self.summed(centred, block, spare, other), block.read(dy, other)
            if sums is not None:
                self.blocks.add_up(found.clamp(max=0).mul_(gradient), sums, block, 2)
            room = block.room_in(kept, other)
            gradient = activation_gradient(gradient, found, self._geometry.activation, self.slopes, room)
        if kept is not None:
            block.write(kept, gradient)
        return gradient

    def through_statistics(self, dy: Tensor, kept: Tensor | None, dx: Tensor, sums: Tensor) -> None:
        """Fill `dx`, given each channel's sums of g and g * n. g is `kept`, or else computed again."""
        geometry, blocks = self._geometry, self.blocks
        totals = (sums * self._weight).view(2, -1, geometry.groups, geometry.channels // geometry.groups)
        shares = totals.sum(3, keepdim=True).expand_as(totals).reshape(sums.shape)
        level, tilt = shares * (self.inverse / -geometry.set_size)
        tilt *= self.inverse
        level, tilt = blocks.spread(level - self.rest * tilt), blocks.spread(tilt)
        for block in blocks:
            centred, spare = self.centred(block, block.scratch[0])[0], block.scratch[1]
            gradient = self.before_activation(dy, centred, block) if kept is None else block.read(kept, spare)
            found = blocks.affine(
                gradient, self.scale[block.sets], level[block.sets], block.room_in(dx, spare)
            )
            block.write(dx, found.addcmul_(centred, tilt[block.sets]))
