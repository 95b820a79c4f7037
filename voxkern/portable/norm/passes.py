"""The torch path of the norms."""

from torch import Tensor

from voxkern.geometry.norm import NormGeometry
from voxkern.portable.norm.formulas import Formulas, NormOperands


def forward(operands: NormOperands, geometry: NormGeometry) -> tuple[Tensor, Tensor]:
    """The output, and the pooled moments."""
    formulas = Formulas(operands, geometry)
    return formulas.output(), formulas.moments()


def backward(
    grad_output: Tensor, operands: NormOperands, geometry: NormGeometry, needs_input: bool
) -> list[Tensor | None]:
    """The gradients of the input, the weight, the bias, the slopes and the residual."""
    return Formulas(operands, geometry).gradients(grad_output)
