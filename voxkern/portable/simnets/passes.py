"""The passes of a SimNets layer. Outputs that fail the matmul algorithm's guards are recomputed exactly.

Finding those outputs reads a tensor's values, so on an accelerator this code synchronises with the host.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from voxkern.geometry.formula import Formula
from voxkern.geometry.simnets import PatchGeometry
from voxkern.portable.formats import accumulator_dtype
from voxkern.portable.simnets.chunks import Chunk, batches_of, chunks
from voxkern.portable.simnets.mex import Mex
from voxkern.portable.simnets.similarity import Similarity
from voxkern.portable.simnets.statistics import Statistics


class _Layer:
    """The operands in the accumulator dtype, padded, and multiplied by epsilon's sign."""

    def __init__(
        self, operands: Sequence[Tensor], geometry: PatchGeometry, formula: Formula, planes: int
    ) -> None:
        dtype = accumulator_dtype(operands[0].dtype)
        input, anchors, gains = (operand.to(dtype) for operand in operands)
        sides = [side for axis in reversed(geometry.axes) for side in (axis.before, axis.after)]
        self.padded = torch.nn.functional.pad(input, sides, value=formula.outside) if any(sides) else input
        self.geometry, self.factorised = geometry, formula.factorises(geometry)
        self.is_negated = formula.is_mex and float(gains) < 0
        if self.is_negated:
            self.padded, anchors = -self.padded, -anchors
        self.tables = [anchors.contiguous(), *([] if formula.is_mex else [gains.contiguous()])]
        self.rule = Mex(formula, abs(float(gains)), planes) if formula.is_mex else Similarity(formula)

    def chunks(self) -> Iterator[tuple[Chunk, Tensor, list[Tensor]]]:
        instances, taps = self.geometry.instances, self.geometry.taps
        row_elements = max(instances, taps) if self.factorised else instances * taps
        for chunk in chunks(self.geometry, row_elements):
            yield chunk, chunk.patches(self.padded), [chunk.table(table) for table in self.tables]


def forward(
    operands: Sequence[Tensor],
    output: Tensor,
    statistics: Statistics,
    geometry: PatchGeometry,
    formula: Formula,
) -> None:
    layer = _Layer(operands, geometry, formula, len(statistics.per_entry))
    for chunk, x, tables in layer.chunks():
        if layer.factorised:
            results, untrusted = layer.rule.factorised(x, tables)
            for (region, instance, row), *terms in _gathered(untrusted, x, tables):
                for result, exact in zip(results, layer.rule.exact(terms[0], terms[1:]), strict=False):
                    result[region, instance, row] = exact.flatten()
        else:
            results = layer.rule.exact(x[:, None], [table[..., None] for table in tables])
        if layer.is_negated:
            results[0] = -results[0]
        chunk.set_outputs(output, results[0])
        for plane, result in zip(statistics.per_entry, results[1:], strict=False):
            chunk.statistic(plane).copy_(result)
    for peaks in statistics[3:]:
        peaks.zero_()  # the fallback recomputes these from the patches, which it has to gather anyway


def backward(
    grad_output: Tensor,
    operands: Sequence[Tensor],
    statistics: Statistics,
    geometry: PatchGeometry,
    formula: Formula,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients in the accumulator dtype, with None for those that are not `wanted`."""
    layer = _Layer(operands, geometry, formula, 0)
    sums = [torch.zeros_like(operand) for operand in (layer.padded, *layer.tables)]
    d_epsilon = layer.padded.new_zeros(())
    for chunk, x, tables in layer.chunks():
        dy = chunk.outputs(grad_output).to(x.dtype)
        if formula.is_mex and wanted[2]:
            d_epsilon += (dy * chunk.statistic(statistics.slope)).sum()
        if layer.factorised:
            parts = _factorised_gradients(layer, chunk, x, tables, dy, statistics, wanted)
        else:
            kept = [chunk.statistic(plane)[:, :, None] for plane in statistics.per_entry[:2]]
            columns = [table[..., None] for table in tables]
            terms = layer.rule.exact_gradients(x[:, None], columns, dy[:, :, None], kept)
            parts = [
                term.sum(3 if index else 1) if wanted[index] else None for index, term in enumerate(terms)
            ]
        for index, (acc, gradient) in enumerate(zip(sums, parts, strict=True)):
            if gradient is not None:
                (chunk.add_to_table if index else chunk.add_to_patches)(acc, gradient)
    sums[0] = sums[0][:, *(slice(axis.before, axis.before + axis.size) for axis in geometry.axes)]
    gradients = [*sums, d_epsilon] if formula.is_mex else sums
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)]


def _factorised_gradients(
    layer: _Layer,
    chunk: Chunk,
    x: Tensor,
    tables: list[Tensor],
    dy: Tensor,
    statistics: Statistics,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    scale = chunk.statistic(statistics.scale)
    if scale.amin() > 0:
        return layer.rule.factorised_gradients(x, tables, dy * scale, wanted)
    trusted = scale > 0
    parts = layer.rule.factorised_gradients(x, tables, torch.where(trusted, dy * scale, 0), wanted)
    planes = [dy, scale, *map(chunk.statistic, statistics.per_entry[1:2])]
    for (region, instance, row), *terms in _gathered(~trusted, x, tables):
        chosen_dy, *kept = (plane[region, instance, row][:, None, None] for plane in planes)
        exact = layer.rule.exact_gradients(terms[0], terms[1:], chosen_dy, kept)
        for index, (acc, term) in enumerate(zip(parts, exact, strict=True)):
            if acc is not None:
                view, place = (acc, instance) if index else (acc.mT, row)
                view.index_put_((region, place), term.squeeze(2), accumulate=True)
    return parts


def _gathered(chosen: Tensor, x: Tensor, tables: list[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Yield the chosen outputs in batches: indices, then patches and tables as (output, tap, 1)."""
    for indices in batches_of(chosen, x.shape[1]):
        region, instance, row = indices
        yield indices, x[region, :, row, None], *(table[region, instance, :, None] for table in tables)
