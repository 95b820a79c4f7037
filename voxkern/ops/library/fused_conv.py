"""activation(conv(cat(inputs)) + residual), as one op.

A convolution is the sum of its parts' convolutions, so the plain op gives each part's gradients.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.geometry.activation import NO_ACTIVATION, Activation
from voxkern.ops.define import Gradients, Saved, define
from voxkern.ops.library.conv import ConvSettings, cached_gradients, gradients
from voxkern.passes.call import Call
from voxkern.passes.conv import ConvOperands
from voxkern.portable.activation import activation_gradient
from voxkern.portable.norm.moments import new_channel_moments


def gradients_by_part(
    needs: set[str],
    grad_sums: Tensor,
    inputs: list[Tensor],
    weight: Tensor,
    history: Tensor | None,
    settings: ConvSettings,
) -> Gradients:
    """Return the gradients of "inputs[0]" and so on, "weight", "bias" and "history" that `needs` names."""
    counts = [part.shape[1] for part in inputs]
    weights = [weight] if len(inputs) == 1 else weight.split(counts, 1)
    found: Gradients = {}
    by_part = []
    for at, part in enumerate(inputs):
        wanted = needs & {"weight", "history", "bias" if at == 0 else ""}
        wanted |= {"input"} if f"inputs[{at}]" in needs else set()
        if not wanted:
            continue
        if history is None:
            by_part.append(gradients(wanted, grad_sums, part, weights[at], settings))
        else:
            frames = history.split(counts, 1)[at]
            by_part.append(cached_gradients(wanted, grad_sums, part, weights[at], frames, settings))
        found[f"inputs[{at}]"] = by_part[-1].get("input")
    for name in needs & {"weight", "history"}:
        pieces = [grads[name] for grads in by_part]
        found[name] = pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
    return found | {"bias": by_part[0]["bias"] if "bias" in needs else None}


class _Fused(NamedTuple):
    """The op returns the output, the activation's input sums, and the output's moments for a norm.

    The last two are empty unless asked for. The sums have a gradient, since the second derivative needs it.
    """

    inputs: list[Tensor]
    weight: Tensor
    bias: Tensor | None
    history: Tensor | None  # The cache, as in `continued_conv3d`.
    residual: Tensor | None
    keeps_sums: bool
    gives_moments: bool
    activation: Activation
    settings: ConvSettings

    def fake(self) -> tuple[Tensor, ...]:
        output = self.settings.new_output(self.inputs[0], self.weight, self.history)
        sums = torch.empty_like(output) if self.keeps_sums else output.new_empty(0)
        return output, sums, new_channel_moments(output) if self.gives_moments else output.new_empty(0)

    def build(self, call: Call) -> tuple[Tensor, ...]:
        extras = {"keeps_sums": self.keeps_sums, "gives_moments": self.gives_moments}
        found = _add_fused(self, call, ConvOperands(*self[:5]), **extras)
        return call.with_absent(found, (True, *extras.values()))

    def save(self, results: tuple[Tensor, ...]) -> Saved:
        saved = _with_parts(self) | {"sums": None}
        if self.keeps_sums or self.activation.keeps_sign:  # Otherwise `vjp` computes the sums again.
            sums = None if self.activation == NO_ACTIVATION else results[self.keeps_sums]
            saved |= {"bias": None, "residual": None, "sums": sums}
        return saved

    @staticmethod
    def vjp(saved: Any, needs: set[str], grad_output: Tensor | None, grad_sums: Tensor | None) -> Gradients:
        inputs = _parts(saved)
        weight, history, settings, sums = saved.weight, saved.history, saved.settings, saved.sums
        terms = [grad_sums] if saved.keeps_sums and grad_sums is not None else []
        if grad_output is not None:
            if sums is None and saved.activation != NO_ACTIVATION:  # The graph was exported for inference.
                operands = inputs, weight, saved.bias, history, saved.residual
                sums = fused_conv3d(*operands, False, False, NO_ACTIVATION, settings)[0]
            terms.append(activation_gradient(grad_output, sums, saved.activation))
        if not terms:
            return {}
        gradient = sum(terms[1:], terms[0])
        return gradients_by_part(needs, gradient, inputs, weight, history, settings) | {"residual": gradient}

    def flops(self, results: Any) -> int:
        return self.settings.flops(self.inputs[0], self.weight, results[0])


class _Affine(NamedTuple):
    """activation(conv(cat(inputs)) * affine[0] + affine[1] + residual), for a batch norm in inference."""

    inputs: list[Tensor]
    weight: Tensor
    bias: Tensor | None
    history: Tensor | None
    residual: Tensor | None
    affine: Tensor  # [2, filters], in the accumulator's dtype
    activation: Activation
    settings: ConvSettings

    def fake(self) -> Tensor:
        return self.settings.new_output(self.inputs[0], self.weight, self.history)

    def build(self, call: Call) -> Tensor:
        return _add_fused(self, call, ConvOperands(*self[:6]))[0]

    def save(self, output: Tensor) -> Saved:
        return _with_parts(self)

    @staticmethod
    def vjp(saved: Any, needs: set[str], grad_output: Tensor) -> Gradients:
        """Only an exported program is differentiated after this fusion, so the sums are not saved."""
        inputs, weight, history, settings = _parts(saved), saved.weight, saved.history, saved.settings
        operands = inputs, weight, saved.bias, history, None
        sums = fused_conv3d(*operands, False, False, NO_ACTIVATION, settings)[0]
        scale, shift = saved.affine[..., None, None, None]
        normed = sums * scale + shift + (0 if saved.residual is None else saved.residual)
        gradient = activation_gradient(grad_output.to(normed.dtype), normed, saved.activation)
        found = gradients_by_part(needs, (gradient * scale).to(sums.dtype), inputs, weight, history, settings)
        affine = torch.stack([term.sum((0, 2, 3, 4)) for term in (gradient * sums, gradient)])
        return found | {"affine": affine, "residual": gradient.to(sums.dtype)}

    def flops(self, output: Tensor) -> int:
        return self.settings.flops(self.inputs[0], self.weight, output)


def _with_parts(op: _Fused | _Affine) -> Saved:
    """Return the op's fields, with each input under a name of its own, since only such tensors are saved."""
    parts = {f"inputs[{at}]": part for at, part in enumerate(op.inputs)}
    return op._asdict() | parts | {"inputs": len(parts)}


def _parts(saved: Any) -> list[Tensor]:
    return [getattr(saved, f"inputs[{at}]") for at in range(saved.inputs)]


def _add_fused(op: _Fused | _Affine, call: Call, operands: ConvOperands, **extras: bool) -> list[Tensor]:
    parts = tuple(part.shape[1] for part in op.inputs)
    return op.settings.add_forward(call, operands, parts=parts, activation=op.activation, **extras)


fused_conv3d = define("fused_conv3d", _Fused, results=2, extras=1)
affine_conv3d = define("affine_conv3d", _Affine)
