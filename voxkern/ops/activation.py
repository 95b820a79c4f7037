"""Parses the `activation=` argument."""

from typing import Any, TypeAlias

from torch import nn

from voxkern._errors import ArgumentError
from voxkern.geometry import arguments
from voxkern.geometry.activation import NO_ACTIVATION, Activation

ActivationLike: TypeAlias = str | nn.Module | None

_NAMES = ("relu", "leaky_relu", "silu", "gelu")


def checked_activation(activation: ActivationLike, takes_prelu: bool = False) -> Activation:
    """Parse a name or a module. A PReLU's slopes are its `weight`, which the caller must check."""
    if activation is None:
        return NO_ACTIVATION
    if isinstance(activation, str):
        arguments.check_choice("activation", activation, _NAMES)
        return Activation(activation, 0.01 if activation == "leaky_relu" else 0.0)
    if _acts_as(activation, nn.ReLU):
        return Activation("relu", 0.0)
    if _acts_as(activation, nn.LeakyReLU):
        slope = arguments.finite_number("activation.negative_slope", activation.negative_slope)
        return Activation("leaky_relu", slope)
    if _acts_as(activation, nn.SiLU):
        return Activation("silu", 0.0)
    if _acts_as(activation, nn.GELU):
        arguments.check_choice("activation.approximate", activation.approximate, ("none", "tanh"))
        return Activation("gelu_tanh" if activation.approximate == "tanh" else "gelu", 0.0)
    if takes_prelu and _acts_as(activation, nn.PReLU):
        return Activation("prelu", 0.0)
    modules = "nn.ReLU, nn.LeakyReLU, nn.SiLU" + (", nn.GELU or nn.PReLU" if takes_prelu else " or nn.GELU")
    error = ArgumentError if isinstance(activation, nn.Module) else TypeError
    raise error(f"activation must be one of {_NAMES}, or an instance of {modules}, but got {activation!r}")


def _acts_as(module: Any, kind: type[nn.Module]) -> bool:
    """Return whether the module is a `kind` that keeps its `forward`. An override may compute anything."""
    return isinstance(module, kind) and type(module).forward is kind.forward
