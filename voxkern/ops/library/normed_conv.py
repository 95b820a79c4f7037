"""conv(activation(norm(input))), as one op that neither writes nor saves the normalised volume.

It is for graph rewrites, which have checked its arguments and asked `NormedPass.wins`. It has reverse mode
only.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern import _torch
from voxkern.geometry.activation import Activation
from voxkern.ops.define import Gradients, Saved, define
from voxkern.ops.library.conv import ConvSettings, gradients
from voxkern.ops.library.norm import NormSettings, norm, norm_gradients
from voxkern.ops.op import Size
from voxkern.passes.call import Call
from voxkern.passes.normed_conv import NormedPass
from voxkern.portable.formats import accumulator_dtype, new_like
from voxkern.portable.norm.formulas import NormOperands
from voxkern.portable.norm.moments import coefficients, new_channel_moments


class Normed(NamedTuple):
    """A volume, and the norm that it waits for."""

    input: Tensor
    moments: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None


class Norm(NamedTuple):
    """As in `NormSettings`, but with no RMS norm and no PReLU."""

    kind: str
    norm_groups: Size
    eps: float
    activation: str
    slope: float

    def settings(self, conv: ConvSettings) -> NormSettings:
        return NormSettings(*self, conv.channels_last, conv.backend)


def _build(
    call: Call,
    name: str,
    normed: Normed,
    rest: tuple[Any, ...],
    norm: Norm,
    gives_moments: bool,
    settings: ConvSettings,
) -> list[Tensor]:
    input, geometry = normed.input, norm.settings(settings).geometry(normed.input.shape)
    stacked = call.plan.empty(3, *input.shape[:2], dtype=accumulator_dtype(input.dtype))
    call.plan.call(
        lambda *vectors: torch.stack(coefficients(*vectors)), *normed[1:], geometry, returns=stacked
    )
    has_bias = name == "forward" and rest[1] is not None
    (plain,) = settings.passes(call, [name], input, settings.geometry(input.shape, rest[0].shape), has_bias)
    pass_ = NormedPass.of(plain, Activation(norm.activation, norm.slope), gives_moments)
    return call.add([pass_], (input, *rest, stacked))[0]


class _Forward(NamedTuple):
    """Its second result is the output's moments, which are empty unless asked for."""

    normed: Normed
    weight: Tensor
    bias: Tensor | None
    norm: Norm
    gives_moments: bool
    settings: ConvSettings

    def fake(self) -> tuple[Tensor, Tensor]:
        shape = self.settings.geometry(self.normed.input.shape, self.weight.shape).output_shape
        output = new_like(self.weight, shape, self.settings.channels_last)
        return output, new_channel_moments(output) if self.gives_moments else output.new_empty(0)

    def build(self, call: Call) -> tuple[Tensor, Tensor]:
        output, *moments = _build(call, "forward", self.normed, (self.weight, self.bias, None), *self[3:])
        return output, moments[0] if moments else call.absent()

    def save(self, results: Any) -> Saved:
        return self.normed._asdict() | {"weight": self.weight, "norm": self.norm, "settings": self.settings}

    @staticmethod
    def vjp(saved: Any, needs: set[str], grad_output: Tensor) -> Gradients:
        normed = Normed(*(getattr(saved, name) for name in Normed._fields))
        weight, settings, operands = saved.weight, saved.settings, NormOperands(*normed, None, None)
        of_norm = {name.removeprefix("norm_") for name in needs - {"weight", "bias", "moments"}}
        wanted = needs & {"weight", "bias"} | ({"input"} if of_norm else set())
        if _torch.needs_gradient(grad_output, *normed):  # the gradients will be differentiated
            volume, _ = norm(operands, saved.norm.settings(settings))
            found = gradients(wanted, grad_output, volume, weight, settings)
        else:
            found = gradients(wanted - {"weight"}, grad_output, normed.input, weight, settings)
            if "weight" in needs:
                found["weight"] = normed_weight_gradient(
                    normed, weight.detach(), grad_output, saved.norm, settings
                )
        if of_norm:
            own = norm_gradients(found.pop("input"), operands, saved.norm.settings(settings), of_norm)
            found |= {name if name == "input" else f"norm_{name}": one for name, one in own.items()}
        return found

    def flops(self, results: Any) -> int:
        return self.settings.flops(self.normed.input, self.weight, results[0])


class _WeightGradient(NamedTuple):
    normed: Normed
    weight: Tensor
    grad_output: Tensor
    norm: Norm
    settings: ConvSettings

    def fake(self) -> Tensor:
        return new_like(self.weight, self.weight.shape, self.settings.channels_last)

    def build(self, call: Call) -> Tensor:
        rest = self.weight, self.grad_output
        return _build(call, "weight_gradient", self.normed, rest, self.norm, False, self.settings)[0]

    def save(self, result: Tensor) -> Saved:
        return {}

    @staticmethod
    def vjp(*_: Any) -> Any:
        raise NotImplementedError("normed_weight_gradient has no derivative where it is called directly")

    def flops(self, result: Tensor) -> int:
        return self.settings.flops(self.normed.input, self.weight, self.grad_output)


normed_conv3d = define("normed_conv3d", _Forward, extras=1)
normed_weight_gradient = define("normed_weight_gradient", _WeightGradient)
