"""A volume that passes read. It keeps its repacked copy, so that two passes make only one."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from voxkern.kernels.conv.fusion import Prologue
from voxkern.kernels.pack import Packed, pack
from voxkern.kernels.strided import Access, Strided, access_of, strided
from voxkern.kernels.vectors import VECTOR_BYTES


@dataclass
class Operand:
    tensor: torch.Tensor
    tf32: bool  # whether products may round it to TF32
    history: torch.Tensor | None = None  # the frames before its first
    repeats: tuple[int, ...] | None = None  # it is upsampled by these factors as it is read
    prologue: Prologue | None = None
    _packed: dict[tuple[int, bool], Packed] = field(default_factory=dict)

    def packed(self, groups: int, *, across_groups: bool = False) -> Packed:
        key = groups, across_groups
        if key not in self._packed:
            self._packed[key] = self.packed_by(
                lambda one: pack(one, groups, self.tf32, across_groups=across_groups)
            )
        return self._packed[key]

    def packed_by(self, repack: Callable[[torch.Tensor], Packed]) -> Packed:
        x = repack(self.tensor)._replace(repeats=self.repeats or (1, 1, 1), prologue=self.prologue)
        if self.history is None:
            return x
        history = repack(self.history)
        if history.pitch == x.pitch:
            return x._replace(history=history.data)
        # One is a view of some of a tensor's channels.
        pitch = x.data.shape[4] * x.channels
        return x._replace(data=x.data.contiguous(), pitch=pitch, history=history.data.contiguous())

    @property
    def is_plain(self) -> bool:
        """Only the general and the depthwise forms can change what they read."""
        return self.repeats is None and self.prologue is None

    @property
    def is_planar(self) -> bool:
        """Whether a loop without taps can load it as it is, in vectors of positions."""
        access = access_of(self.tensor)
        return access.run > 1 and not access.channels_inner and not self.tf32 and self.is_plain

    def in_vectors(self) -> Strided:
        """For such a loop: the volume itself if it is planar, or else its packed copy."""
        if self.is_planar:
            return strided(self.tensor)
        data = self.packed(1).data
        run = min(VECTOR_BYTES // data.element_size(), data.shape[5])
        return strided(data.squeeze(4).movedim(4, 1), Access(True, run, is_even=True))
