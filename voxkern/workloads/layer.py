"""The base of every workload's layer: its operands, a call of voxkern's op, and that call's passes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern.portable.formats import new_tensor
from voxkern.runtime.device import Gpu
from voxkern.workloads.listing import OpsOnMeta, listing_passes


class BaseLayer(ABC):
    @property
    @abstractmethod
    def shapes(self) -> Sequence[tuple[int, ...]]:
        """The shapes of the operands, and last that of the output gradient."""

    @abstractmethod
    def in_voxkern(self, *args: Any, **kwargs: Any) -> Tensor:
        """Call voxkern's op on the operands."""

    def random_operands(self, dtype: torch.dtype, layout: str, generator: torch.Generator) -> list[Tensor]:
        return [
            new_tensor(shape, dtype, generator.device, layout == "channels_last").normal_(generator=generator)
            for shape in self.shapes
        ]

    def passes(
        self, dtype: torch.dtype, layout: str, gpu: Gpu, train: bool = True, bias: bool = True
    ) -> list[Any]:
        """Return the passes of a real call, one per tuning key. This allocates no memory, at any size.

        `bias=False` leaves out the last operand, which is a convolution's bias.
        """
        *leaves, grad_output = (
            new_tensor(shape, dtype, "meta", layout == "channels_last") for shape in self.shapes
        )
        with listing_passes(gpu) as listed, OpsOnMeta(), torch.set_grad_enabled(train):
            output = self.in_voxkern(*(leaf.requires_grad_(train) for leaf in leaves[: None if bias else -1]))
            if train:
                output.backward(grad_output)
        return list({pass_.key: pass_ for pass_, _ in listed}.values())
