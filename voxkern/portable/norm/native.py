"""The norms on a GPU, on torch's own norm kernels. `kernels/norm/backward.py` gives the formulas.

As in a plain torch model, the residual and the activation are separate ops, and each rounds its result.
The op saves only its input, so a backward pass with an activation first recomputes the norm.
"""

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.geometry.norm import NormGeometry
from voxkern.portable.activation import activate, activation_gradient
from voxkern.portable.formats import accumulator_dtype
from voxkern.portable.norm.batch_norm_kernels import BatchNormKernels, are_preferred
from voxkern.portable.norm.formulas import NormOperands, inverse_deviation
from voxkern.portable.norm.moments import coefficients, for_channels, pooled


def takes(input: Tensor, geometry: NormGeometry) -> bool:
    """Whether this module applies. torch 2.11's RMS norm has 32-bit row offsets (pytorch/pytorch#181555)."""
    return are_preferred(input) and (geometry.kind != "rms" or input.numel() < 2**31)


def forward(operands: NormOperands, geometry: NormGeometry, channels_last: bool) -> tuple[Tensor, Tensor]:
    """Return the output and the pooled moments."""
    norm = _norm_of(operands, geometry, channels_last)
    output = _plus(norm.output(), operands.residual)
    return activate(output, geometry.activation, operands.slopes, inplace=True), norm.moments.clone()


def backward(
    grad_output: Tensor,
    operands: NormOperands,
    geometry: NormGeometry,
    channels_last: bool,
    wanted: tuple[bool, ...],
) -> list[Tensor | None]:
    """Return the gradients of the input, weight, bias, slopes and residual. Only `wanted` ones are valid."""
    norm, gradient, dslopes = _norm_of(operands, geometry, channels_last), grad_output, None
    if geometry.activation.name != "none":
        before, slopes = _plus(norm.output(), operands.residual), operands.slopes
        grad_output = grad_output.to(before.dtype)
        if slopes is None:
            gradient = activation_gradient(grad_output, before, geometry.activation, out=before)
        else:
            by_channel = _per_channel(slopes[None].to(before.dtype), before)
            gradient, terms = _torch.prelu_backward(grad_output, before, by_channel)
            dslopes = _channel_sums(terms).sum_to_size(slopes.shape) if wanted[3] else None
    return [*norm.gradients(gradient, wanted), dslopes, gradient]


def _norm_of(operands: NormOperands, geometry: NormGeometry, channels_last: bool) -> "_Centred | _Rms":
    if geometry.kind != "rms":
        return _Centred(operands, geometry, channels_last)
    return _FlooredRms(operands, geometry) if geometry.eps_is_floor else _Rms(operands, geometry)


class _Centred:
    """An instance, group or batch norm."""

    def __init__(self, operands: NormOperands, geometry: NormGeometry, channels_last: bool) -> None:
        input, moments, weight, self._bias = operands[:4]
        self._geometry = geometry
        self._kernels = BatchNormKernels(input, geometry.kind == "group", channels_last)
        self._x = self._kernels.dense(input)
        self.moments = pooled(self._kernels.moments(self._x) if moments is None else moments, geometry)
        self._weight = self.moments.new_ones(geometry.channels) if weight is None else weight

    def output(self) -> Tensor:
        vectors = coefficients(self.moments, self._weight, self._bias, self._geometry)
        return self._kernels.affine(self._x, *(vector[: len(self.moments)] for vector in vectors))

    def gradients(self, gradient: Tensor, wanted: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
        geometry, kernels = self._geometry, self._kernels
        gradient, moments = kernels.dense(gradient), for_channels(self.moments, geometry)
        is_batch_norm = geometry.groups == geometry.channels and kernels.calls == 1
        if not is_batch_norm and self._x.dtype == moments.dtype and self._x.is_contiguous():
            return self._group_norm_gradients(gradient, wanted[0])
        layer = moments, self._weight, geometry.eps, geometry.kind != "fixed"
        dx, dweight, dbias = kernels.gradients(gradient, self._x, *layer, wanted[0] and is_batch_norm)
        if wanted[0] and not is_batch_norm:
            dx = self._input_gradient(gradient, moments, torch.stack([dweight, dbias]))
        return dx, dweight.sum(0), dbias.sum(0)

    def _group_norm_gradients(self, gradient: Tensor, wants_dx: bool) -> tuple[Tensor | None, ...]:
        geometry, (mean, variance) = self._geometry, self.moments.unbind(2)
        vectors = (
            mean.contiguous(),
            inverse_deviation(variance, geometry),
            self._weight.to(mean.dtype).contiguous(),
        )
        sizes = *geometry.shape[:2], geometry.positions, geometry.groups
        backward = torch.ops.aten.native_group_norm_backward.default
        return tuple(backward(gradient, self._x, *vectors, *sizes, [wants_dx, True, True]))

    def _input_gradient(self, gradient: Tensor, moments: Tensor, sums: Tensor) -> Tensor:
        """Compute a group norm's dx from each channel's sums of g * n and of g.

        torch's group norm kernel moves two fewer volumes. But on a GPU it copies channels-last operands,
        and in half precision it would round the statistics and could overflow the weight's gradient.
        """
        geometry = self._geometry
        mean, variance = moments.unbind(2)
        rstd = inverse_deviation(variance, geometry)
        by_group = (sums * self._weight).unflatten(2, (geometry.groups, -1)).sum(3) / -geometry.set_size
        slope, intercept = (for_channels(means, geometry) * rstd for means in by_group)
        dx = self._kernels.affine(self._x, mean, slope * rstd, intercept)
        return dx.addcmul_(gradient, _per_channel(rstd * self._weight, dx))


class _Rms:
    """An RMS norm. torch's kernel needs the channels last, and the input in the weight's dtype."""

    def __init__(self, operands: NormOperands, geometry: NormGeometry) -> None:
        input, _, weight, self._bias = operands[:4]
        dtype = input.dtype if weight is None else torch.promote_types(input.dtype, weight.dtype)
        self._x, self._weight = _rows(input, dtype), None if weight is None else weight.to(dtype)
        self._channels, self._eps = [geometry.channels], geometry.eps
        self._rstd: Tensor | None = None
        self.moments = input.new_empty(0, dtype=accumulator_dtype(input.dtype))

    def output(self) -> Tensor:
        output, self._rstd = _torch.rms_norm(self._x, self._channels, self._weight, self._eps)
        return _channels_first(_plus(output, self._bias))

    def gradients(self, gradient: Tensor, wanted: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
        if self._rstd is None:
            _, self._rstd = _torch.rms_norm(self._x, self._channels, None, self._eps)
        dx, dweight = _torch.rms_norm_backward(
            _rows(gradient, self._x.dtype), self._x, self._channels, self._rstd, self._weight, wanted[:2]
        )
        dx = _channels_first(dx) if wanted[0] else None
        return dx, dweight, _channel_sums(gradient) if wanted[2] else None


class _FlooredRms(_Rms):
    """An RMS norm whose eps is a floor. Like `F.normalize`, it is computed from the vectors' lengths."""

    def __init__(self, operands: NormOperands, geometry: NormGeometry) -> None:
        super().__init__(operands, geometry)
        lengths = torch.linalg.vector_norm(self._x, dim=-1, keepdim=True, dtype=self.moments.dtype)
        squares = lengths.square_().div_(geometry.channels)
        self._is_floored = squares < geometry.eps
        self._rstd: Tensor = inverse_deviation(squares, geometry)

    def output(self) -> Tensor:
        return _channels_first(_plus(self._scaled(self._x), self._bias))

    def gradients(self, gradient: Tensor, wanted: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
        dx, *others = super().gradients(gradient, wanted)
        if dx is not None:  # Below the floor the divisor is a constant.
            rows = dx.movedim(1, -1)
            torch.where(self._is_floored, self._scaled(_rows(gradient, dx.dtype)), rows, out=rows)
        return dx, *others

    def _scaled(self, rows: Tensor) -> Tensor:
        scaled = torch.mul(rows, self._rstd, out=torch.empty_like(rows))
        return scaled if self._weight is None else scaled.mul_(self._weight)


def _rows(volume: Tensor, dtype: torch.dtype) -> Tensor:
    return volume.movedim(1, -1).to(dtype, memory_format=torch.contiguous_format).contiguous()


def _channels_first(rows: Tensor) -> Tensor:
    """Move the channel axis in place, since an op's result is copied if it is a view."""
    moved = rows.movedim(-1, 1)
    return rows.as_strided_(moved.shape, moved.stride())


def _plus(output: Tensor, term: Tensor | None) -> Tensor:
    return output if term is None else output.add_(term)


def _per_channel(values: Tensor, volume: Tensor) -> Tensor:
    """Reshape [N or 1, C or 1] to broadcast against `volume`."""
    return values.view(*values.shape, *[1] * (volume.dim() - 2))


def _channel_sums(volume: Tensor) -> Tensor:
    return volume.sum([0, *range(2, volume.dim())], dtype=accumulator_dtype(volume.dtype))
