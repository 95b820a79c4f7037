"""`crop_extent` sets the extent of a model's coordinate layers, since `Sequential` cannot pass it on.

Open `with` blocks belong to a thread or an asyncio task. Activation checkpointing repeats a forward pass
later, and on a GPU in another thread, so each checkpoint stores the blocks that were open when it began.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

from voxkern import _torch
from voxkern._errors import ArgumentError
from voxkern.geometry.axes import NamedAxes
from voxkern.nn._axes import WithNamedAxes
from voxkern.ops.coords import Extent, extent_tensor

_Block: TypeAlias = "dict[_LayerExtent, Tensor | None]"


class _Scope(NamedTuple):
    """The blocks that apply to the running code, with the innermost last."""

    blocks: tuple[_Block, ...] = ()
    # A backward pass does not inherit its caller's blocks, so a scope lasts only for this autograd node.
    node: Any = None
    origin: Literal["caller", "checkpoint", "unknown"] = "caller"


_scope = ContextVar("voxkern.crop_extent", default=_Scope())  # noqa: B039 - it is immutable


class _LayerExtent(_torch.LiveValue):
    """Looks up one layer's extent on every call, whether the layer is compiled or not."""

    def __init__(self, default: Tensor | None = None) -> None:
        self.default: Tensor | None = default
        self.was_cropped = False
        self.open_blocks: set[int] = set()  # the ids of the blocks that give it an extent, in any thread
        self.traced_blocks: tuple[Tensor | None, ...] = ()  # the extents of blocks inside compiled code

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def read(self) -> Tensor | None:
        scope: _Scope = _current_scope()
        for block in reversed(scope.blocks):
            if self in block:
                return block[self]
        if scope.origin == "caller" and self.open_blocks:
            # This thread may be a worker of the one that opened the block, or have an unrelated input.
            raise RuntimeError(
                "another thread or task has a crop_extent block open on this layer, and this one has none: "
                "open a block here too, with extent=None for coordinates from -1 to 1"
            )
        if scope.origin == "unknown" and self.was_cropped:
            raise RuntimeError(
                "a coordinate layer was called during a backward pass, by something other than torch's "
                "checkpointing, so its extent is unknown: open crop_extent inside the repeated function"
            )
        return self.default


class WithExtent(WithNamedAxes):
    def __init__(self) -> None:
        super().__init__()
        self._crop = _LayerExtent()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        del state["_crop"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_crop": _LayerExtent()})

    def _replicate_for_data_parallel(self) -> Self:
        """Give the replica the current extent, since it runs in another thread and serves only one call."""
        replica: Self = super()._replicate_for_data_parallel()
        extent = self._extent(None)
        replica._crop = _LayerExtent(None if extent is None else extent.clone())
        return replica

    def _extent(self, given: Extent | None) -> Any:
        if given is not None:
            return given
        return self._crop.traced_blocks[-1] if self._crop.traced_blocks else self._crop.value


@contextlib.contextmanager
def crop_extent(model: torch.nn.Module, extent: Extent | None) -> Iterator[None]:
    """Inside the block, `extent` is the default of every `AddCoords` and `CoordConv` layer of `model`.

    `extent` takes the same forms as in `add_coords`, and applies to the thread that opens the block.
    Activation checkpointing repeats a forward pass with its original extent, wherever `backward` is called.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    layers = [layer for layer in model.modules() if isinstance(layer, WithExtent)]
    if not layers:
        raise ArgumentError(
            f"model must hold an AddCoords or a CoordConv layer, but this {type(model).__name__} has none: "
            "a function takes extent as an argument"
        )
    crops = [layer._crop for layer in layers]
    # A tensor is an input of a compiled graph, whereas numbers would be compiled in.
    extents = [
        None if extent is None else extent_tensor(extent, NamedAxes(None, layer.spatial), torch.float64)
        for layer in layers
    ]
    with (_traced_block if torch.compiler.is_dynamo_compiling() else _block)(crops, extents):
        yield


@contextlib.contextmanager
def _traced_block(crops: list[_LayerExtent], extents: list[Tensor | None]) -> Iterator[None]:
    """A block for Dynamo, which cannot trace a ContextVar. No thread sees its writes: they share a graph."""
    for crop, extent in zip(crops, extents, strict=True):
        crop.traced_blocks = (*crop.traced_blocks, extent)
    try:
        yield
    finally:
        for crop in crops:
            crop.traced_blocks = crop.traced_blocks[:-1]


@contextlib.contextmanager
def _block(crops: list[_LayerExtent], extents: list[Tensor | None]) -> Iterator[None]:
    block, outer, current = dict(zip(crops, extents, strict=True)), _scope.get(), _current_scope()
    _scope.set(inner := current._replace(blocks=(*current.blocks, block)))
    for crop, extent in block.items():
        if extent is not None:
            crop.was_cropped = True
            crop.open_blocks.add(id(block))
    try:
        yield
    finally:
        for crop in crops:
            crop.open_blocks.discard(id(block))
        # Blocks in interleaved generators may end in any order.
        now = _scope.get()
        others = tuple(other for other in now.blocks if other is not block)
        _scope.set(outer if now is inner else now._replace(blocks=others))


@_torch.hidden_from_dynamo
def _current_scope() -> _Scope:
    """Return the running code's scope, and store it in the enclosing checkpoints that have none yet.

    Layers call this, and so do blocks before they open. The first call in a checkpoint therefore sees the
    scope in which the checkpoint began.
    """
    scope, node = _scope.get(), _torch.running_node()
    if node is not None and node is not scope.node:
        stored = getattr(node, "crop_scope", None)
        scope = _Scope((), node, "unknown") if stored is None else stored.restored()
    for variables in _torch.enclosing_function_forwards():
        if not hasattr(ctx := variables["ctx"], "crop_scope"):
            ctx.crop_scope = _StoredScope(scope)
            if hasattr(ctx, "run_function"):  # torch's checkpoint; compiled autograd runs it outside any node
                ctx.run_function = ctx.crop_scope.wrapped(ctx.run_function)
    for checkpoint in _torch.enclosing_nonreentrant_checkpoints():
        if not hasattr(checkpoint, "crop_scope"):
            # Any node may start a non-reentrant recomputation, so the running node does not identify it.
            checkpoint.crop_scope = _StoredScope(scope)
            checkpoint.recompute_fn = checkpoint.crop_scope.wrapped(checkpoint.recompute_fn)
    return scope


class _StoredScope:
    def __init__(self, scope: _Scope) -> None:
        self._blocks, self._is_known = scope.blocks, scope.origin != "unknown"
        self._versions = self._current_versions()

    def restored(self) -> _Scope:
        if self._current_versions() != self._versions:
            raise RuntimeError(
                "the extent of a crop_extent block was changed in place before checkpointing repeated the "
                "forward pass that used it: give each block a tensor of its own"
            )
        return _Scope(self._blocks, _torch.running_node(), "checkpoint" if self._is_known else "unknown")

    def wrapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @_torch.hidden_from_dynamo
        def in_scope(*arguments: Any, **keywords: Any) -> Any:
            token = _scope.set(self.restored())
            try:
                return function(*arguments, **keywords)
            finally:
                _scope.reset(token)

        return in_scope

    def _current_versions(self) -> list[int]:
        extents = [extent for block in self._blocks for extent in block.values() if extent is not None]
        return [_torch.version(extent) for extent in extents if not extent.is_inference()]
