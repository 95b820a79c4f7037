"""torch's batch norm kernels, applied to the channels of any norm.

They are torch's only kernels that take half-precision data with float32 statistics and parameters, so no
volume has to be widened. They reduce over all elements of a channel, so for per-sample statistics every
(sample, channel) pair is presented to them as a channel.
"""

import torch
from torch import Tensor

from voxkern.portable.formats import accumulator_dtype, format_of

# A channels-last volume needs one call per sample. Below this many elements per sample, one transposing
# copy of the batch is assumed to cost less than those launches.
_MIN_SAMPLE_ELEMENTS = 2**21
_DEVICE_TYPES = ("cuda",)


def are_preferred(volume: Tensor) -> bool:
    """Whether to use these kernels. A CPU is faster in cache-sized blocks, and other devices lack some."""
    return volume.device.type in _DEVICE_TYPES


class BatchNormKernels:
    """Runs the kernels on volumes from `dense`. Statistics and coefficients are [N or 1, C]."""

    def __init__(self, input: Tensor, per_sample: bool, channels_last: bool) -> None:
        batch, self._channels = input.shape[:2]
        self._shape = batch if per_sample else 1, self._channels
        self._per_sample, self._dtype = per_sample, accumulator_dtype(input.dtype)
        keeps_format = self._shape[0] == 1 or input.shape[1:].numel() >= _MIN_SAMPLE_ELEMENTS
        self._format = format_of(input.dim(), channels_last and keeps_format and self._channels > 1)
        self._channels_last = self._format != torch.contiguous_format
        self.calls = self._shape[0] if self._channels_last else 1

    def dense(self, volume: Tensor) -> Tensor:
        return volume.contiguous(memory_format=self._format)

    def moments(self, x: Tensor) -> Tensor:
        """Return each channel's mean and biased variance, stacked on the last axis."""
        # Given no running statistics, the CPU kernel would round its results to the input's dtype.
        unused = x.new_zeros(2, self._shape[0] * self._channels // self.calls, dtype=self._dtype)
        results = [torch.batch_norm_update_stats(part, unused[0], unused[1], 0.0) for part in self._parts(x)]
        return torch.stack([self._joined(statistic) for statistic in zip(*results, strict=True)], 2)

    def affine(self, x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        """Compute (x - mean) * scale + shift with a single rounding."""
        output = torch.empty_like(x, memory_format=self._format)
        means, scales, shifts = map(self._vectors, (mean, scale, shift))
        variance, unused = torch.ones_like(means[0]), (mean.new_empty(0), mean.new_empty(0))
        for at, (part, out) in enumerate(zip(self._parts(x), self._parts(output), strict=True)):
            statistics = means[at], variance, False, 0.0, 0.0
            torch.native_batch_norm(part, scales[at], shifts[at], *statistics, out=(out, *unused))
        return output

    def gradients(
        self,
        dy: Tensor,
        x: Tensor,
        moments: Tensor,
        weight: Tensor,
        eps: float,
        training: bool,
        wants_dx: bool,
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """Return a batch norm's dx, dweight and dbias. `wants_dx` requires that `calls` is 1."""
        mean, variance = moments.unbind(2)
        vectors = map(self._vectors, (weight, mean, variance, (variance + eps).rsqrt()))
        results = [
            torch.ops.aten.native_batch_norm_backward.default(
                dy_part, x_part, gamma, mean, variance, mean, rstd, training, eps, [wants_dx, True, True]
            )
            for dy_part, x_part, gamma, mean, variance, rstd in zip(
                self._parts(dy), self._parts(x), *vectors, strict=True
            )
        ]
        dx, dweight, dbias = zip(*results, strict=True)
        return self._like(x, dx[0]) if wants_dx else None, self._joined(dweight), self._joined(dbias)

    def _parts(self, volume: Tensor) -> tuple[Tensor, ...]:
        """Return one view per kernel call: [rows, C] for channels-last, else [N, C, positions]."""
        if self._channels_last:
            return volume.movedim(1, -1).view(self.calls, -1, self._channels).unbind()
        return (volume.view(1 if self._per_sample else len(volume), -1, volume.shape[2:].numel()),)

    def _like(self, volume: Tensor, part: Tensor) -> Tensor:
        """Undo `_parts`, for the result of the only call."""
        return part.contiguous().as_strided_(volume.shape, volume.stride())

    def _vectors(self, values: Tensor) -> Tensor:
        """Return `values` with one row per kernel call."""
        return values.to(self._dtype).expand(self._shape).contiguous().view(self.calls, -1)

    def _joined(self, vectors: tuple[Tensor, ...]) -> Tensor:
        return (torch.cat(vectors) if self.calls > 1 else vectors[0]).view(self._shape)
