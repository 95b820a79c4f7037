"""The coordinate convolution workload, with its voxkern, torch and reference implementations."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from voxkern.geometry.conv import ConvGeometry, conv_geometry
from voxkern.geometry.coords import Coords
from voxkern.ops.coords import coord_conv
from voxkern.portable.formats import accumulator_dtype
from voxkern.reference.coords import add_coords
from voxkern.workloads.conv import ConvLayer


@dataclass(frozen=True)
class CoordLayer(ConvLayer):
    """A coordinate convolution of its kernel's rank. `geometry` leaves out the coordinate channels."""

    radius: bool = False
    radius_center: float = 0.0
    extent: tuple[Any, ...] | None = None

    is_exact_on_integers = False

    @property
    def coords(self) -> Coords:
        return Coords(len(self.kernel), self.radius, self.radius_center)

    @property
    def weight(self) -> tuple[int, ...]:
        return (self.filters, self.input[1] + self.coords.channels, *self.kernel)

    @property
    def geometry(self) -> ConvGeometry:
        weight = self.filters, self.input[1], *self.kernel
        return conv_geometry(self.input, weight, *self.window, self.padding_mode)

    def in_voxkern(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        window = self.stride, self.padding, self.dilation
        return coord_conv(input, weight, bias, *window, self.padding_mode, self.coords, self.extent)

    def in_reference(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return super().in_reference(self._with_coords(input), weight, bias)

    def in_magnitudes(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        data, added = self._with_coords(input).split([input.shape[1], self.coords.channels], 1)
        return super().in_reference(torch.cat([data, added.abs()], 1), weight, bias)

    def in_peer(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute torch's result with float32 coordinates, and round it once."""
        dtype = accumulator_dtype(input.dtype)
        bias = None if bias is None else bias.to(dtype)
        return super().in_torch(self._with_coords(input).to(dtype), weight.to(dtype), bias).to(input.dtype)

    def in_torch(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Concatenate the default extent's coordinates and convolve, as a torch user would."""
        ramps = [torch.linspace(-1, 1, size, device=input.device) * (size > 1) for size in input.shape[2:]]
        grid = torch.stack(torch.meshgrid(ramps, indexing="ij"))
        if self.radius:
            grid = torch.cat([grid, (grid - self.radius_center).norm(dim=0)[None]])
        added = grid.to(input.dtype).expand(len(input), *grid.shape)
        if input.stride(1) == 1:  # Otherwise the concatenation would change the memory format.
            added = added.movedim(1, -1).contiguous().movedim(-1, 1)
        return super().in_torch(torch.cat([input, added], 1), weight, bias)

    def _with_coords(self, input: Tensor) -> Tensor:
        dtype = accumulator_dtype(input.dtype)
        extent = None if self.extent is None else torch.tensor(self.extent, dtype=dtype)
        return add_coords(input, self.radius, self.radius_center, extent)
