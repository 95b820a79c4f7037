"""`torch.nn.functional`'s norms and `interpolate` on voxkern's ops, with the conventions of `_functional`.

Results have torch's dtype, and its strides unless `channels_last` lets them keep the input's format.
"""

from typing import Any

from torch import Tensor

from voxkern import _torch
from voxkern.distributed.shards import is_sharded
from voxkern.geometry.interpolate import is_disputed, is_whole_nearest_exact
from voxkern.ops import interpolate as interpolate_ops
from voxkern.ops.autocast import widened_for
from voxkern.ops.norm import norm
from voxkern.ops.tensors import is_channels_last


def _has_known_rules(input: Tensor) -> bool:
    """Whether we know the strides and dtypes of torch's results. Other devices' kernels choose their own."""
    return input.device.type in ("cpu", "cuda")


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    *,
    channels_last: bool,
) -> Tensor | None:
    if not _has_known_rules(input):
        return None
    kind, running = "instance" if use_input_stats else "fixed", (running_mean, running_var, momentum)
    keeps = None if channels_last else False
    return norm(kind, input, weight, bias, eps, None, None, 1, *running, channels_last=keeps)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    channels_last: bool,
) -> Tensor | None:
    if not _has_known_rules(input):
        return None
    keeps = None if channels_last or input.is_cpu else False
    input = widened_for("group_norm", input)
    return norm("group", input, weight, bias, eps, None, None, num_groups, channels_last=keeps)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *,
    channels_last: bool,
) -> Tensor | None:
    # For other inputs, torch's own kernels disagree on the result's strides.
    is_usual = input.is_contiguous() or (input.dim() in (4, 5) and is_channels_last(input))
    if not _has_known_rules(input) or not (is_usual or channels_last):
        return None
    is_channels_last_eval = not (training or channels_last or input.is_contiguous())
    if input.is_cuda and is_channels_last_eval and _torch.needs_gradient(input):
        return None  # torch's gradient loses the memory format.
    kind = "batch" if training else "fixed"
    return norm(kind, input, weight, bias, eps, None, None, 1, running_mean, running_var, momentum)


def interpolate(
    input: Tensor,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
    antialias: bool = False,
    *,
    channels_last: bool,
) -> Tensor | None:
    if not _has_known_rules(input) or antialias or (recompute_scale_factor and scale_factor is None):
        return None
    if is_whole_nearest_exact(mode, scale_factor):
        mode = "nearest"
    if (
        not (channels_last or is_sharded(input))
        and mode == "nearest"
        and input.dim() == 5
        and is_channels_last(input)
        and _torch.needs_gradient(input)
    ):
        return None  # Only this kernel of torch's loses the memory format, and only in its gradient.
    if is_disputed(input.shape[2:], scale_factor, recompute_scale_factor):
        return None
    input = widened_for("upsample_trilinear3d", input)
    return interpolate_ops.interpolate(input, size, scale_factor, mode, align_corners)
