"""Splitting of a mixture's similarity map into pieces, so that memory stays bounded."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from voxkern.geometry.pieces import Piece, pieces
from voxkern.geometry.simnets import PatchGeometry
from voxkern.portable.formats import accumulator_dtype

# The size of a piece's map. On a CPU it should stay in cache, and on a GPU it must hide launch overhead.
_CPU_ELEMENTS = 2**19
_GPU_ELEMENTS = 2**24


def _pieces(geometry: PatchGeometry, device: torch.device) -> Iterator[Piece]:
    elements = _CPU_ELEMENTS if device.type == "cpu" else _GPU_ELEMENTS
    return pieces(geometry, max(elements // geometry.instances, 1))


def fits_one_piece(geometry: PatchGeometry, device: torch.device) -> bool:
    """Whether the map needs no splitting. That is true of every piece of a larger map."""
    return len(list(itertools.islice(_pieces(geometry, device), 2))) < 2


class Pieces:
    """The operands in the accumulator dtype. The input is padded first, so every piece is the same layer."""

    def __init__(self, input: Tensor, offsets: Tensor, geometry: PatchGeometry, outside: float) -> None:
        """`geometry` is the similarity's geometry, with the regions of the MEX."""
        self.dtype, self._geometry = accumulator_dtype(input.dtype), geometry
        sides = [side for axis in reversed(geometry.axes) for side in (axis.before, axis.after)]
        input = input.to(self.dtype)
        self.padded = torch.nn.functional.pad(input, sides, value=outside) if any(sides) else input
        self.offsets = offsets.to(self.dtype).unflatten(0, geometry.groups[1:])

    def __iter__(self) -> Iterator[tuple[Piece, Tensor, Tensor]]:
        """Yield each piece with its input and its offsets."""
        for piece in _pieces(self._geometry, self.padded.device):
            offsets = self.offsets[piece.groups].flatten(0, len(piece.groups) - 1)
            yield piece, self.padded[piece.inputs], offsets

    def unpadded(self, padded: Tensor) -> Tensor:
        return padded[:, *(slice(axis.before, axis.before + axis.size) for axis in self._geometry.axes)]
