"""An `extent` for every coordinate layer of a model, since an argument cannot pass through a `Sequential`."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from voxkern import _torch
from voxkern._errors import ArgumentError
from voxkern.geometry.axes import NamedAxes
from voxkern.nn._axes import WithNamedAxes
from voxkern.ops.coords import Extent, extent_tensor

# Of each layer, autograd's nodes from its last block that made any.
_ended: weakref.WeakKeyDictionary[Any, range] = weakref.WeakKeyDictionary()


class _Crop:
    """Holds a block's extent, so that no copy or pickle of a layer keeps it after the block."""

    def __init__(self, ends: Tensor | None) -> None:
        self.ends = ends
        # A block that checkpointing opens again is the right one.
        is_first_pass = not torch.compiler.is_compiling() and _torch.running_node_number() is None
        self.first_node = _torch.next_node_number() if is_first_pass else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class WithExtent(WithNamedAxes):
    # Not in the thread's state: DataParallel and checkpointing run a layer in other threads.
    _crop: _Crop | None = None

    def __init__(self) -> None:
        super().__init__()
        self._crop = None  # as a block leaves it, or a compiled function that holds one would compile twice

    def _extent(self, given: Extent | None) -> Extent | None:
        if given is None and not torch.compiler.is_compiling():
            self._refuse_late_recomputation()
        return self._crop.ends if given is None and self._crop is not None else given

    def _refuse_late_recomputation(self) -> None:
        node, crop = _torch.running_node_number(), self._crop
        if node is None or _torch.is_replica(self) or (crop is not None and crop.first_node is None):
            return
        if node in _ended.get(self, ()) or (crop is not None and node < (crop.first_node or 0)):
            raise RuntimeError(
                "checkpointing repeats the forward pass: call backward inside the crop_extent block that it "
                "ran in, or open the block inside the checkpointed function"
            )


@contextlib.contextmanager
def crop_extent(model: torch.nn.Module, extent: Extent | None) -> Iterator[None]:
    """Inside the block, `extent` is the default of every `AddCoords` and `CoordConv` layer of `model`.

    It takes `add_coords`' forms. Activation checkpointing repeats the forward pass, so with it `backward`
    must be called inside the block too.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    layers = [layer for layer in model.modules() if isinstance(layer, WithExtent)]
    if not layers:
        raise ArgumentError(
            f"model must hold an AddCoords or a CoordConv layer, but this {type(model).__name__} has none: "
            "a function takes extent as an argument"
        )
    # A tensor is an input of a compiled graph, whereas numbers would be compiled in.
    crops = [
        _Crop(None if extent is None else extent_tensor(extent, NamedAxes(None, one.spatial), torch.float64))
        for one in layers
    ]
    outer = [layer._crop for layer in layers]
    try:
        for layer, crop in zip(layers, crops, strict=True):
            layer._crop = crop
        yield
    finally:
        for layer, crop, previous in zip(layers, crops, outer, strict=True):
            layer._crop, crop.ends = previous, None
            if crop.first_node is not None and (nodes := range(crop.first_node, _torch.next_node_number())):
                _ended[layer] = nodes
