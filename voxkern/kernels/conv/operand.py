"""A volume that passes read. It keeps its repacked copy, so that two passes make only one."""

import torch

from voxkern.kernels.pack import Packed, pack
from voxkern.kernels.strided import Access, Strided, access_of, strided
from voxkern.kernels.vectors import VECTOR_BYTES


class Operand:
    """`tf32` says whether products may round it to TF32."""

    def __init__(self, tensor: torch.Tensor, tf32: bool) -> None:
        self.tensor, self.tf32 = tensor, tf32
        self._packed: dict[tuple[int, bool], Packed] = {}

    def packed(self, groups: int, *, across_groups: bool = False) -> Packed:
        key = groups, across_groups
        if key not in self._packed:
            self._packed[key] = pack(self.tensor, groups, self.tf32, across_groups=across_groups)
        return self._packed[key]

    @property
    def is_planar(self) -> bool:
        """Whether a loop without taps can load it as it is, in vectors of positions."""
        access = access_of(self.tensor)
        return access.run > 1 and not access.channels_inner and not self.tf32

    def in_vectors(self) -> Strided:
        """For such a loop: the volume itself if it is planar, or else its packed copy."""
        if self.is_planar:
            return strided(self.tensor)
        data, pitch, *_ = self.packed(1)
        run = min(VECTOR_BYTES // data.element_size(), data.shape[5])
        return strided(data.squeeze(4).movedim(4, 1), Access(True, run, pitch=pitch))
