"""A volume that a convolution reads, with whatever is fused into its loads."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch

from voxkern.kernels.conv.fusion import Prologue
from voxkern.kernels.pack import Packed, pack
from voxkern.kernels.strided import Access, Strided, access_of, strided
from voxkern.kernels.vectors import VECTOR_BYTES
from voxkern.runtime.plan import Plan


class Operand(NamedTuple):
    tensor: torch.Tensor
    tf32: bool  # Whether products may round it to TF32.
    cache: torch.Tensor | None = None  # The cached frames that come before its first.
    repeats: tuple[int, ...] | None = None  # It is upsampled by these factors as it is read.
    prologue: Prologue | None = None

    def packed(self, plan: Plan, groups: int, *, across_groups: bool = False) -> Packed:
        """Return the packed copy, which all passes of the plan share."""
        if (key := (self, groups, across_groups)) not in plan.shared:
            plan.shared[key] = self.packed_by(
                plan, lambda tensor: pack(plan, tensor, groups, self.tf32, across_groups=across_groups)
            )
        return cast(Packed, plan.shared[key])

    def packed_by(self, plan: Plan, repack: Callable[[torch.Tensor], Packed]) -> Packed:
        x = repack(self.tensor)._replace(repeats=self.repeats or (1, 1, 1), prologue=self.prologue)
        if self.cache is None:
            return x
        cache = repack(self.cache)
        if cache.pitch == x.pitch:
            return x._replace(cache=cache.data)
        # One of the two is a view of some of a tensor's channels.
        pitch = x.data.shape[4] * x.channels
        return x._replace(data=plan.contiguous(x.data), pitch=pitch, cache=plan.contiguous(cache.data))

    @property
    def is_plain(self) -> bool:
        """Whether nothing changes the elements as they are read, which im2col and a plain GEMM require."""
        return self.repeats is None and self.prologue is None

    @property
    def is_ncdhw(self) -> bool:
        """Whether a loop without taps can load the tensor in place, in vectors of positions."""
        access = access_of(self.tensor)
        return access.vector > 1 and not access.channels_inner and not self.tf32 and self.is_plain

    def in_vectors(self, plan: Plan) -> Strided:
        """Return the volume itself if such a loop can load it, or else its packed copy."""
        if self.is_ncdhw:
            return strided(self.tensor)
        data = self.packed(plan, 1).data
        vector = min(VECTOR_BYTES // data.element_size(), data.shape[5])
        return strided(data.squeeze(4).movedim(4, 1), Access(True, vector, evenly_spaced=True))
