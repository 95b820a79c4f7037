"""The MEX and similarity workloads, with their voxkern, torch and reference implementations."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from voxkern.geometry.formula import Formula
from voxkern.geometry.simnets import PatchGeometry, mex_geometry, region_sizes, similarity_geometry
from voxkern.ops.mixture import similarity_mex
from voxkern.ops.simnets import mex, mex_formula, similarity, similarity_formula
from voxkern.portable.formats import new_tensor
from voxkern.reference import simnets as reference
from voxkern.workloads.layer import BaseLayer

_GRID = 2**-10


@dataclass(frozen=True)
class PatchLayer(BaseLayer):
    """A SimNets layer. Its fields are named after the op's arguments, and list a size for every axis."""

    input: tuple[int, ...]
    num_instances: int
    blocks: tuple[int, ...]

    @property
    @abstractmethod
    def geometry(self) -> PatchGeometry: ...

    @property
    @abstractmethod
    def formula(self) -> Formula: ...

    @property
    @abstractmethod
    def parameter_shapes(self) -> list[tuple[int, ...]]: ...

    @abstractmethod
    def in_voxkern(self, input: Tensor, *parameters: Tensor) -> Tensor: ...

    @abstractmethod
    def in_torch(self, input: Tensor, *parameters: Tensor) -> Tensor:
        """Compute the layer as a torch user would: unfold, then one term per patch, instance and tap."""

    def in_reference(self, input: Tensor, *parameters: Tensor) -> Tensor:
        return self.in_torch(input.double(), *(parameter.double() for parameter in parameters))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the input, the parameters and the output gradient."""
        return [self.input, *self.parameter_shapes, self.geometry.output_shape]

    @property
    def terms(self) -> int:
        return math.prod(self.geometry.output_shape) * self.geometry.taps

    def with_output(self, batch: int, size: tuple[int, ...]) -> Self:
        """Return this layer with just enough input for an output of about this height and width."""
        size = (2, *size)[2 - len(self.input) :]  # A volume keeps two planes.
        needed = (
            min(max((count - 1) * axis.stride + axis.taps - 2 * axis.before, 1), axis.size)
            for count, axis in zip(size, self.geometry.axes[1:], strict=True)
        )
        return replace(self, input=(min(batch, self.input[0]), self.input[1], *needed))

    def random_operands(self, dtype: torch.dtype, layout: str, generator: torch.Generator) -> list[Tensor]:
        """Draw values on a grid, so that float32 and float64 agree on each x + offset, and each maximum."""
        operands = []
        for index, shape in enumerate(self.shapes):
            is_image = index in (0, len(self.shapes) - 1)
            operand = new_tensor(shape, dtype, generator.device, is_image and layout == "channels_last")
            values = torch.randn(shape, generator=generator, device=generator.device)
            operands.append(operand.copy_(values.div_(_GRID).round_().mul_(_GRID)))
        if not self.formula.is_mex:
            operands[2].abs_().add_(0.25)
        return operands


@dataclass(frozen=True)
class MexLayer(PatchLayer):
    """A MEX layer, whose operands may include a tensor for epsilon after the offsets."""

    strides: tuple[int, ...] = (1, 1, 1)
    padding: tuple[int, ...] = (0, 0, 0)
    epsilon: float = 1.0
    softmax_mode: bool = False
    blocks_out_of_bounds_value: float = 0.0
    blocks_round_down: bool = True
    use_unshared_regions: bool = True
    shared_offset_region: tuple[int, ...] = (-1,)
    unshared_offset_region: tuple[int, ...] = (-1,)

    @property
    def geometry(self) -> PatchGeometry:
        window = self.blocks, self.padding, self.strides, self.blocks_round_down
        return mex_geometry(self.input, self.num_instances, *window, self.use_unshared_regions, self._region)

    @property
    def formula(self) -> Formula:
        return mex_formula(self.epsilon, self.softmax_mode, self.blocks_out_of_bounds_value)[0]

    @property
    def parameter_shapes(self) -> list[tuple[int, ...]]:
        return [self.geometry.anchors_shape]

    def in_voxkern(self, input: Tensor, *parameters: Tensor) -> Tensor:
        epsilon = parameters[1] if parameters[1:] else self.epsilon
        window = self.padding, self.strides, None, epsilon, *self._border
        regions = self.use_unshared_regions, self.shared_offset_region, self.unshared_offset_region
        return mex(input, parameters[0], None, self.softmax_mode, *window, *regions)

    def in_torch(self, input: Tensor, *parameters: Tensor) -> Tensor:
        return self._naively(reference.plain_mex, input, *parameters)

    def in_reference(self, input: Tensor, *parameters: Tensor) -> Tensor:
        return self._naively(reference.mex, input.double(), *(parameter.double() for parameter in parameters))

    @property
    def _border(self) -> tuple[float, bool]:
        return self.blocks_out_of_bounds_value, self.blocks_round_down

    @property
    def _region(self) -> tuple[int, ...]:
        return self.unshared_offset_region if self.use_unshared_regions else self.shared_offset_region

    def _naively(
        self, reduce: Callable[..., Tensor], input: Tensor, offsets: Tensor, *epsilon: Tensor
    ) -> Tensor:
        windows = reference.patches(input, self.blocks, self.strides, self.padding, *self._border)
        sizes = region_sizes("region", self._region, input.dim() - 2)
        region = [
            length if size < 0 else size for size, length in zip(sizes, windows.shape[2:-1], strict=True)
        ]
        terms = reference.mex_terms(windows, offsets, self.use_unshared_regions, region)
        return reduce(terms, epsilon[0] if epsilon else float(self.epsilon), self.softmax_mode)


@dataclass(frozen=True)
class SimilarityLayer(PatchLayer):
    strides: tuple[int, ...] = (2, 2)
    padding: tuple[int, ...] = (0, 0)
    similarity_function: str = "L2"
    normalization_term: bool = False
    normalization_term_fudge: float = 0.001
    ignore_nan_input: bool = False
    out_of_bounds_value: float = 0.0

    @property
    def geometry(self) -> PatchGeometry:
        return similarity_geometry(
            self.input, (self.num_instances, self.input[1], *self.blocks), self.strides, self.padding
        )

    @property
    def formula(self) -> Formula:
        return similarity_formula(self.similarity_function, *self._density, self.out_of_bounds_value)

    @property
    def parameter_shapes(self) -> list[tuple[int, ...]]:
        return [(self.num_instances, self.input[1], *self.blocks)] * 2

    def in_voxkern(self, input: Tensor, *parameters: Tensor) -> Tensor:
        templates, weights = parameters
        options = self.similarity_function, self.blocks, self.strides, self.padding, *self._density
        return similarity(input, templates, weights, *options, self.out_of_bounds_value)

    def in_torch(self, input: Tensor, *parameters: Tensor) -> Tensor:
        templates, weights = parameters
        windows = reference.patches(
            input, templates.shape[1:], (1, *self.strides), (0, *self.padding), self.out_of_bounds_value
        )
        return reference.similarity(windows, templates, weights, self.similarity_function, *self._density)

    @property
    def _density(self) -> tuple[bool, float, bool]:
        return self.normalization_term, self.normalization_term_fudge, self.ignore_nan_input


@dataclass(frozen=True)
class MixtureLayer(SimilarityLayer):
    """A similarity, then a MEX of `outputs` instances over all templates. Epsilon may follow the offsets."""

    outputs: int = 1
    epsilon: float = 1.0
    softmax_mode: bool = True
    use_unshared_regions: bool = False
    shared_offset_region: tuple[int, ...] = (-1,)
    unshared_offset_region: tuple[int, ...] = (-1,)

    @property
    def mex(self) -> MexLayer:
        axes = len(self.blocks)
        window = (self.num_instances, *[1] * axes), (1,) * (1 + axes), (0,) * (1 + axes)
        return MexLayer(self.geometry.output_shape, self.outputs, *window, **self._keywords(_MEX_FIELDS))

    @property
    def parameter_shapes(self) -> list[tuple[int, ...]]:
        return [*super().parameter_shapes, *self.mex.parameter_shapes]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [self.input, *self.parameter_shapes, self.mex.shapes[-1]]

    @property
    def terms(self) -> int:
        return super().terms + self.mex.terms

    def in_voxkern(self, input: Tensor, *parameters: Tensor) -> Tensor:
        templates, weights, offsets, *epsilon = parameters
        mex = self._keywords(_MEX_FIELDS) | {"epsilon": epsilon[0] if epsilon else self.epsilon}
        similarity = self._keywords([field.name for field in fields(SimilarityLayer)[2:]])
        return similarity_mex(input, templates, weights, offsets, similarity=similarity, mex=mex)

    def in_torch(self, input: Tensor, *parameters: Tensor) -> Tensor:
        return self.mex.in_torch(super().in_torch(input, *parameters[:2]), *parameters[2:])

    def in_reference(self, input: Tensor, *parameters: Tensor) -> Tensor:
        wide = [operand.double() for operand in (input, *parameters[:2])]
        return self.mex.in_reference(super().in_torch(*wide), *parameters[2:])

    def _keywords(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


_MEX_FIELDS = [field.name for field in fields(MixtureLayer)[len(fields(SimilarityLayer)) + 1 :]]
