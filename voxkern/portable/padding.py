"""Padding and its transpose, which adds each padded element's gradient to the element that it copied."""

from collections.abc import Sequence

from torch import Tensor

from voxkern.geometry.window import Axis
from voxkern.portable.formats import new_like


def padded(tensor: Tensor, axes: Sequence[tuple[Axis, str]]) -> Tensor:
    """Return a padded copy, with a separate mode for each axis.

    The backward pass pads again, so this writes each element only once. torch's `pad` makes one copy per
    mode, zero-fills first, and makes a circularly padded copy contiguous.
    """
    if not axes:
        return tensor
    shape = (*tensor.shape[:2], *(axis.padded_size for axis, _ in axes))
    result = interior = new_like(tensor, shape, tensor.stride(1) == 1)
    borders = []
    for dim, (axis, mode) in enumerate(axes, start=2):
        before, interior, after = interior.split_with_sizes([axis.before, axis.size, axis.after], dim)
        borders += [(interior, before, dim, mode, True), (interior, after, dim, mode, False)]
    interior.copy_(tensor)
    for border in reversed(borders):  # An axis's borders include the corners of the later axes.
        _fill_border(*border)
    return result


def _fill_border(interior: Tensor, border: Tensor, dim: int, mode: str, leading: bool) -> None:
    size, width = interior.shape[dim], border.shape[dim]
    if mode == "zeros" or width == 0:
        border.zero_()
    elif mode == "reflect":
        border.copy_(interior.narrow(dim, 1 if leading else size - 1 - width, width).flip(dim))
    elif mode == "replicate":
        border.copy_(interior.narrow(dim, 0 if leading else size - 1, 1))
    else:
        border.copy_(interior.narrow(dim, size - width if leading else 0, width))


def add_border(interior: Tensor, border: Tensor, dim: int, mode: str, *, leading: bool) -> None:
    """Add the gradient of the padding on one side of `dim` to the gradient of the input, in place.

    Using slices makes this deterministic, which torch's own padding gradients are not on a GPU.
    """
    size, width = interior.shape[dim], border.shape[dim]
    if mode == "zeros" or width == 0:
        return
    if mode == "reflect":
        start, border = (1 if leading else size - 1 - width), border.flip(dim)
    elif mode == "replicate":
        start, border = (0 if leading else size - 1), border.sum(dim, keepdim=True)
    else:
        start = size - width if leading else 0
    interior.narrow(dim, start, border.shape[dim]).add_(border)


def fold_padding(gradient: Tensor, dim: int, axis: Axis, mode: str) -> Tensor:
    """Add both borders of `dim` to the interior in place, and return the interior as a view."""
    before, interior, after = gradient.split_with_sizes([axis.before, axis.size, axis.after], dim)
    add_border(interior, before, dim, mode, leading=True)
    add_border(interior, after, dim, mode, leading=False)
    return interior
