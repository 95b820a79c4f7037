"""The norm ops, which take (N, C, *size) of any rank: activation(norm(input) * weight + bias + residual).

    output, pooled = norm(NormOperands(input, moments, weight, bias, slopes, residual), settings)
    gradients = norm_gradients(grad_output, operands, settings, needs)

`portable/norm/moments.py` defines moments. If `norm` is given the input's moments, such as [N, C, 2] from the
op that produced it, it skips the statistics pass but still differentiates through them. Given None, it
computes them. They are constants only for the kind "fixed". The backward pass needs them, pooled or not,
except in an RMS norm, which has none. The moments argument never gets a gradient itself.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from voxkern import _torch
from voxkern.geometry.activation import Activation
from voxkern.geometry.norm import NormGeometry
from voxkern.ops.batching import Mapped
from voxkern.ops.define import Gradients, Saved, define
from voxkern.ops.op import Size
from voxkern.ops.tensors import need_torchs_ops, shape_of
from voxkern.passes.call import Call
from voxkern.passes.norm import NormPass
from voxkern.portable.norm.formulas import Formulas, NormOperands

_DIFFERENTIABLE = ("input", "weight", "bias", "slopes", "residual")


class NormSettings(NamedTuple):
    """The trailing arguments of both ops."""

    kind: str  # This and the next two fields are described in `NormGeometry`.
    groups: Size
    eps: float
    activation: str
    slope: float
    channels_last: bool  # the memory format of every volume among the results
    backend: str
    eps_is_floor: bool = False  # see `NormGeometry`

    def geometry(self, shape: Sequence[int]) -> NormGeometry:
        activation = Activation(self.activation, self.slope)
        return NormGeometry(tuple(shape), self.kind, self.groups, self.eps, activation, self.eps_is_floor)

    def pass_of(self, name: str, operands: NormOperands, wanted: Sequence[bool] = ()) -> NormPass:
        input, _, *parameters, residual = operands
        like = tuple(None if vector is None else (vector.shape[0], vector.dtype) for vector in parameters)
        formats = input.dtype, self.channels_last, like, residual is not None
        return NormPass(name, self.geometry(input.shape), *formats, tuple(wanted))


class _Norm(NamedTuple):
    operands: NormOperands
    settings: NormSettings

    def fake(self) -> tuple[Tensor, ...]:
        return tuple(self.settings.pass_of("forward", self.operands).new_results(self.operands.input.device))

    def build(self, call: Call) -> tuple[Tensor, ...]:
        operands, settings = self
        return tuple(call.add([settings.pass_of("forward", operands)], operands)[0])

    def composed(self) -> tuple[Tensor, ...]:
        formulas = Formulas(self.operands, self.settings.geometry(shape_of(self.operands.input)))
        return formulas.output(), formulas.moments()

    def save(self, results: tuple[Tensor, Tensor]) -> Saved:
        saved = self.operands._asdict() | {"moments": results[1], "settings": self.settings}
        # With no activation, the residual's gradient is the output's.
        return saved | {"residual": None} if self.settings.activation == "none" else saved

    @staticmethod
    def vjp(saved: Any, needs: set[str], grad_output: Tensor) -> Gradients:
        return norm_gradients(grad_output, _operands_of(saved), saved.settings, needs)

    @staticmethod
    def jvp(saved: Any, tangents: Any) -> Tensor:
        formulas = Formulas(_operands_of(saved), saved.settings.geometry(saved.input.shape))
        return formulas.tangent(_operands_of(tangents))

    def vmap(self, mapped: Mapped) -> Any:
        operands, settings = self
        if settings.kind in ("group", "rms") and not mapped.has("weight", "bias", "slopes"):
            joined = operands._replace(**mapped.joined(0, "input", "moments", "residual"))
            axis, inner = 0, [mapped.batch("input")] * 2
        elif settings.kind != "rms":
            channels = mapped.leading("input").shape[2]
            changes = mapped.joined(1, "input", "moments", "residual") | mapped.joined(0, "weight", "bias")
            if operands.slopes is not None:
                changes["slopes"] = mapped.leading("slopes").expand(-1, channels).flatten()
            joined, axis, inner = operands._replace(**changes), 1, [channels, settings.groups]
            settings = settings._replace(groups=settings.groups * mapped.size)
        else:
            return None
        results = zip(mapped.call(_Norm(joined, settings)), inner, strict=True)
        return tuple(zip(*(mapped.parted(result, axis, size) for result, size in results), strict=True))


def _operands_of(named: Any) -> NormOperands:
    return NormOperands(*(getattr(named, name) for name in NormOperands._fields))


class _NormBackward(NamedTuple):
    """The backward op. It returns a gradient for each of `_DIFFERENTIABLE`, empty if it is not wanted."""

    grad_output: Tensor
    operands: NormOperands
    needs: list[bool]  # whether the input, the parameters and the residual need gradients
    settings: NormSettings

    def fake(self) -> tuple[Tensor, ...]:
        gradients = self._pass().new_results(self.grad_output.device)
        return tuple(
            gradients.pop(0) if wanted else self.grad_output.new_empty(0) for wanted in self._wanted()
        )

    def build(self, call: Call) -> tuple[Tensor, ...]:
        (gradients,) = call.add([self._pass()], (*self.operands, self.grad_output))
        return call.with_absent(gradients, self._wanted())

    def save(self, results: tuple[Tensor, ...]) -> Saved:
        return {}

    @staticmethod
    def vjp(*_: Any) -> Any:
        raise NotImplementedError("norm_backward has no derivative where it is called directly")

    @staticmethod
    def jvp(*_: Any) -> Any:
        return _NormBackward.vjp()

    def _wanted(self) -> list[bool]:
        input, parameters, residual = self.needs
        present = [operand is not None for operand in self.operands[2:]]
        return [input, *(parameters and has for has in present[:3]), residual and present[3]]

    def _pass(self) -> NormPass:
        return self.settings.pass_of("backward", self.operands, self._wanted())


def norm_gradients(
    grad_output: Tensor, operands: NormOperands, settings: NormSettings, needs: Collection[str]
) -> Gradients:
    """Return the gradients that `needs` names. `grad_output` is the gradient of the activated output.

    If the gradients may themselves be differentiated, they are computed with torch's own functions.
    """
    gradients: Sequence[Tensor | None] = [None] * 5
    if settings.activation == "none":
        operands = operands._replace(residual=None)
    wanted = ["input" in needs, any(name in needs for name in _DIFFERENTIABLE[1:4])]
    wanted.append("residual" in needs and operands.residual is not None)
    is_differentiated = _torch.is_transformed() or _torch.needs_gradient(grad_output, *operands)
    if is_differentiated or need_torchs_ops(grad_output):
        gradients = Formulas(operands, settings.geometry(operands.input.shape)).gradients(grad_output)
    elif any(wanted):
        gradients = norm_backward(grad_output, operands, wanted, settings)
    named = dict(zip(_DIFFERENTIABLE, gradients, strict=True))
    if settings.activation == "none":
        named["residual"] = grad_output
    return {name: gradient for name, gradient in named.items() if name in needs}


norm = define("norm", _Norm, extras=1)
norm_backward = define("norm_backward", _NormBackward, results=5)
