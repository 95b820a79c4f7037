"""The public norms. Each is activation(norm(input) * weight + bias + residual), in one op."""

import math
from typing import Any

import torch
from torch import Tensor

from voxkern._errors import ArgumentError
from voxkern.distributed.shards import is_sharded, whole
from voxkern.geometry import arguments
from voxkern.ops import sharded_norm, tensors
from voxkern.ops.activation import ActivationLike, checked_activation
from voxkern.ops.checked import checked_once
from voxkern.ops.library import norm as library
from voxkern.ops.library.norm import NormSettings
from voxkern.portable.formats import accumulator_dtype
from voxkern.portable.norm.formulas import NormOperands
from voxkern.runtime import dispatch
from voxkern.runtime.settings import autocasts

_VECTORS = ("weight", "bias", "activation.weight", "running_mean", "running_var")


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.instance_norm`, with the keywords of `group_norm`."""
    kind = "instance" if arguments.flag("use_input_stats", use_input_stats) else "fixed"
    return norm(kind, input, weight, bias, eps, activation, residual, 1, running_mean, running_var, momentum)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.group_norm`, then a residual and an activation, through Triton kernels on a GPU.

    Args:
        input: (N, C, *size), with any strides.
        num_groups: the number of groups, which must divide C.
        weight, bias: (C,). With a half-precision input they may be float32.
        eps: added to the variance.
        activation: "relu", "leaky_relu", "silu" or "gelu", torch's module for one of those, or an `nn.PReLU`.
        residual: added before the activation. It has the input's shape and dtype.

    Returns:
        activation(norm(input) + residual), in the input's dtype and memory format, under autocast too.
    """
    return norm("group", input, weight, bias, eps, activation, residual, num_groups)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, with the keywords of `group_norm`."""
    kind = "batch" if arguments.flag("training", training) else "fixed"
    return norm(kind, input, weight, bias, eps, activation, residual, 1, running_mean, running_var, momentum)


def channel_rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    activation: ActivationLike = None,
    residual: Tensor | None = None,
) -> Tensor:
    """input / sqrt(mean(input^2 over axis 1) + eps) * weight + bias, with the keywords of `group_norm`."""
    return norm("rms", input, weight, bias, eps, activation, residual)


def norm(
    kind: str,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: Any,
    residual: Tensor | None,
    num_groups: int = 1,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    momentum: float = 0.0,
    *,
    channels_last: bool | None = None,
    eps_is_floor: bool = False,
) -> Tensor:
    """Apply a norm. `kind` is "instance" or a `NormGeometry` kind. The layout defaults to the input's."""
    name, slope = checked_activation(activation, takes_prelu=True)
    slopes, moments = activation.weight if name == "prelu" else None, None
    eps, momentum = arguments.finite_number("eps", eps), arguments.finite_number("momentum", momentum)
    if eps < 0:
        raise ArgumentError(f"eps must be at least 0, but got {eps}")
    if isinstance(residual, Tensor) and isinstance(input, Tensor) and autocasts(input.device.type):
        residual = residual.to(input.dtype) if residual.is_floating_point() else residual
    given = input, residual, weight, bias, slopes, running_mean, running_var
    groups, is_channels_last, backend = checked_once(_checked, given, (kind, num_groups))

    if running_mean is not None and running_var is not None:
        if torch.is_grad_enabled() and (running_mean.requires_grad or running_var.requires_grad):
            raise ArgumentError("running_mean and running_var have no gradient, so must not require one")
        if kind == "fixed":
            moments = torch.stack([running_mean, running_var], 1)[None].to(accumulator_dtype(input.dtype))
    options = is_channels_last if channels_last is None else channels_last, backend, eps_is_floor
    settings = NormSettings("group" if kind == "instance" else kind, groups, eps, name, slope, *options)
    operands = NormOperands(input, moments, weight, bias, slopes, residual)
    output, moments = (sharded_norm.norm if is_sharded(input) else library.norm)(operands, settings)
    if running_mean is not None and running_var is not None and kind != "fixed" and input.numel() > 0:
        count = settings.geometry(input.shape).set_size
        update_running(whole(running_mean), whole(running_var), whole(moments), count, momentum)
    return output


def update_running(mean: Tensor, variance: Tensor, pooled: Tensor, count: int, momentum: float) -> None:
    """Update running statistics like torch: with unbiased variance, averaged over an instance norm's samples.

    Only the updated value is rounded, since a batch's statistic may overflow half precision. `lerp` is
    avoided because it turns an infinite running statistic into NaN.
    """
    means, variances = pooled.detach().unbind(2)
    for running, measured in (mean, means), (variance, variances * (count / (count - 1))):
        updated = (running.to(measured.dtype) * (1 - momentum) + measured * momentum).to(running.dtype)
        running.copy_(updated[0] if len(updated) == 1 else updated.mean(0))


def _checked(input: Tensor, residual: Tensor | None, *rest: Any) -> tuple[int, bool, str]:
    """Check the operands. Return the group count, whether the input is channels-last, and the back end."""
    *vectors, kind, num_groups = rest
    tensors.check_is_dense("input", input)
    tensors.check_is_real("input", input)
    shape = tuple(input.shape)
    if input.dim() < 2 or shape[1] == 0:
        raise ArgumentError(f"input must be (N, C, *size) with at least one channel, but has shape {shape}")
    if kind in ("instance", "batch") and math.prod(shape[2:]) * (shape[0] if kind == "batch" else 1) == 1:
        raise ArgumentError(
            f"input must have more than 1 value per channel to take statistics of, but has shape {shape}"
        )
    groups = arguments.positive_integer("num_groups", num_groups) if kind == "group" else shape[1]
    if shape[1] % groups:
        raise ArgumentError(f"num_groups={groups} must divide the input's {shape[1]} channels")
    if residual is not None:
        tensors.check_is_dense("residual", residual)
        tensors.check_matches_input("residual", residual, input)
        if residual.shape != input.shape:
            raise ArgumentError(
                f"residual must have the input's shape, {shape}, but has {tuple(residual.shape)}"
            )
    for name, vector in zip(_VECTORS, vectors, strict=True):
        if vector is not None:
            _check_vector(name, vector, input)
    missing = [name for name, vector in zip(_VECTORS[3:], vectors[3:], strict=True) if vector is None]
    if len(missing) == 1 or (missing and kind == "fixed"):
        reason = "the input's statistics are not used" if kind == "fixed" else "the other one is"
        raise ArgumentError(f"{' and '.join(missing)} must be given, since {reason}")
    return groups, input.dim() in (4, 5) and tensors.is_channels_last(input), dispatch.current_choice()


def _check_vector(name: str, vector: Tensor, input: Tensor) -> None:
    tensors.check_is_dense(name, vector)
    tensors.check_is_real(name, vector)
    is_mixed = torch.float64 not in (vector.dtype, input.dtype)
    if not is_mixed or vector.device != input.device:
        tensors.check_matches_input(name, vector, input)
    may_be_shared = name == "activation.weight"
    if vector.dim() != 1 or not (vector.shape[0] == input.shape[1] or (may_be_shared and len(vector) == 1)):
        raise ArgumentError(
            f"{name} must have an entry for each of the input's {input.shape[1]} channels"
            f"{', or one for all' * may_be_shared}, but has shape {tuple(vector.shape)}"
        )
