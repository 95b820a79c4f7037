"""conv(activation(norm(input))), as one op that neither writes nor saves the normalised volume.

Only graph rewrites call it, once they have checked its arguments and asked `ConvPass.prologue_wins`. It has
no forward-mode derivative.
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
from voxkern.passes.conv import ConvOperands
from voxkern.portable.formats import accumulator_dtype, new_like
from voxkern.portable.norm.formulas import NormOperands
from voxkern.portable.norm.moments import coefficients, new_channel_moments


class Normed(NamedTuple):
    """A volume, with the operands of the norm that has yet to be applied to it."""

    input: Tensor
    moments: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None


class Norm(NamedTuple):
    """The fields of `NormSettings`, with no RMS norm and no PReLU."""

    kind: str
    norm_groups: Size
    eps: float
    activation: str
    slope: float

    def settings(self, conv: ConvSettings) -> NormSettings:
        return NormSettings(*self, conv.channels_last, conv.backend)


def _add_normed(
    op: "_Forward | _WeightGradient", call: Call, name: str, gives_moments: bool = False, **tensors: Any
) -> list[Tensor]:
    """Plan the norm's coefficients, and then the pass `name`, which takes `tensors` too."""
    input, vectors, norm = op.normed.input, op.normed[1:], op.norm
    geometry = norm.settings(op.settings).geometry(input.shape)
    stacked = call.plan.empty(3, *input.shape[:2], dtype=accumulator_dtype(input.dtype))
    call.plan.call(lambda *args: torch.stack(coefficients(*args)), *vectors, geometry, returns=stacked)
    operands = ConvOperands([input], op.weight, coefficients=stacked, **tensors)
    activation = Activation(norm.activation, norm.slope)
    return op.settings.add_passes(call, [name], operands, normed=activation, gives_moments=gives_moments)[0]


def normed_gradients(
    needs: set[str], grad_output: Tensor, normed: Normed, weight: Tensor, norm: Norm, settings: ConvSettings
) -> dict[str, Any]:
    """Return the convolution's `gradients`. That of "input" belongs to the normalised volume."""
    found = gradients(needs - {"weight"}, grad_output, normed.input, weight, settings)
    if "weight" in needs:
        found["weight"] = normed_weight_gradient(normed, weight.detach(), grad_output, norm, settings)
    return found


class _Forward(NamedTuple):
    """The op returns the output and its moments, which are empty unless asked for."""

    normed: Normed
    weight: Tensor
    bias: Tensor | None
    norm: Norm
    gives_moments: bool
    settings: ConvSettings

    def fake(self) -> tuple[Tensor, Tensor]:
        output = self.settings.new_output(self.normed.input, self.weight)
        return output, new_channel_moments(output) if self.gives_moments else output.new_empty(0)

    def build(self, call: Call) -> tuple[Tensor, Tensor]:
        output, *moments = _add_normed(self, call, "forward", self.gives_moments, bias=self.bias)
        return output, moments[0] if moments else call.absent()

    def save(self, results: Any) -> Saved:
        return self.normed._asdict() | {"weight": self.weight, "norm": self.norm, "settings": self.settings}

    @staticmethod
    def vjp(saved: Any, needs: set[str], grad_output: Tensor) -> Gradients:
        normed = Normed(*(getattr(saved, name) for name in Normed._fields))
        weight, settings, operands = saved.weight, saved.settings, NormOperands(*normed, None, None)
        of_norm = {name.removeprefix("norm_") for name in needs - {"weight", "bias", "moments"}}
        wanted = needs & {"weight", "bias"} | ({"input"} if of_norm else set())
        if _torch.needs_gradient(grad_output, *normed):  # The gradients will be differentiated.
            volume, _ = norm(operands, saved.norm.settings(settings))
            found = gradients(wanted, grad_output, volume, weight, settings)
        else:
            found = normed_gradients(wanted, grad_output, normed, weight, saved.norm, settings)
        if of_norm:
            own = norm_gradients(found.pop("input"), operands, saved.norm.settings(settings), of_norm)
            found |= {name if name == "input" else f"norm_{name}": grad for name, grad in own.items()}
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
        return _add_normed(self, call, "weight_gradient", grad_output=self.grad_output)[0]

    def save(self, result: Tensor) -> Saved:
        return {}

    @staticmethod
    def vjp(*_: Any) -> Any:
        raise NotImplementedError("normed_weight_gradient has no derivative where it is called directly")

    def flops(self, result: Tensor) -> int:
        return self.settings.flops(self.normed.input, self.weight, self.grad_output)


normed_conv3d = define("normed_conv3d", _Forward, extras=1)
normed_weight_gradient = define("normed_weight_gradient", _WeightGradient)
