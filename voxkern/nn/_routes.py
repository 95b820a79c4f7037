"""What a patched layer runs in place of one of its methods."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from voxkern.geometry.axes import STANDARD_AXES
from voxkern.nn import _video_layers
from voxkern.nn._conv import run_transposed
from voxkern.nn._pool import run_avg_pool, run_max_pool
from voxkern.ops.conv import conv
from voxkern.ops.tensors import kernels_could_take


class Route:
    """Pickled models name this class and its `kind`s, so neither may be renamed or moved."""

    def __init__(self, layer: nn.Module, kind: str) -> None:
        # A cycle would keep a deleted model's memory until the collector ran.
        self._layer, self.kind = weakref.ref(layer), kind

    def __reduce__(self) -> tuple[Any, ...]:
        return Route, (self._layer(), self.kind)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        layer = self._layer()
        if layer is None:
            raise RuntimeError(
                "the layer that this method was patched on is gone: keep it, or patch its copy"
            )
        result = _FUNCTIONS[self.kind](layer, *arguments, **named)
        return self.original(*arguments, **named) if result is None else result

    @property
    def __code__(self) -> Any:
        """This and the signature are what `torch.export` reads of a model's `forward`."""
        return self.original.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.original)

    @property
    def original(self) -> Any:
        layer = self._layer()
        return getattr(type(layer), METHODS[self.kind]).__get__(layer)


def attach(layer: nn.Module, kind: str) -> None:
    for one in kind, "replicate":
        vars(layer)[METHODS[one]] = Route(layer, one)


def rank_of(layer: nn.Module) -> int:
    if isinstance(layer, nn.modules.conv._ConvNd):
        return len(layer.kernel_size)
    return (
        3
        if isinstance(layer, (nn.MaxPool3d, nn.AvgPool3d))
        else 2
        if isinstance(layer, (nn.MaxPool2d, nn.AvgPool2d))
        else 1
    )


def _conv(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if not kernels_could_take(input, weight):
        return None
    padding = layer.padding
    if layer.padding_mode != "zeros":  # torch then reads this, and so tools that tile images set it
        sides = layer._reversed_padding_repeated_twice
        padding = [(sides[at], sides[at + 1]) for at in range(len(sides) - 2, -1, -2)]
    window = layer.stride, padding, layer.dilation, layer.groups, layer.padding_mode
    return conv(rank_of(layer), input, weight, bias, *window)


def _conv_transpose(layer: Any, input: Tensor, output_size: Any = None) -> Tensor | None:
    # Reading `weight` would run its parametrisation once more, which may have state.
    if not kernels_could_take(input, layer._parameters.get("weight", input)):
        return None
    return run_transposed(layer, input, output_size, STANDARD_AXES)


def _max_pool(layer: Any, input: Tensor) -> Any:
    return run_max_pool(layer, input, rank_of(layer), STANDARD_AXES) if kernels_could_take(input) else None


def _avg_pool(layer: Any, input: Tensor) -> Tensor | None:
    return run_avg_pool(layer, input, rank_of(layer), STANDARD_AXES) if kernels_could_take(input) else None


def _replicate(layer: nn.Module) -> nn.Module:
    """`DataParallel` makes shallow copies, whose routes must lead to their own parameters."""
    replica = type(layer)._replicate_for_data_parallel(layer)
    for name, value in vars(layer).items():
        if isinstance(value, Route):
            vars(replica)[name] = Route(replica, value.kind)
    return replica  # type: ignore[no-any-return]


# Each returns None to leave the call to the layer's own method.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "wan": _video_layers.wan,
    "hunyuan_video": _video_layers.hunyuan_video,
    "cogvideox": _video_layers.cogvideox,
    "replicate": _replicate,
}
METHODS = dict.fromkeys(_FUNCTIONS, "forward") | {
    "conv": "_conv_forward",
    "replicate": "_replicate_for_data_parallel",
}
