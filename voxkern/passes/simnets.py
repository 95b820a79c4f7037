"""The passes of MEX and similarity."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from voxkern.geometry.formula import Formula
from voxkern.geometry.simnets import PatchGeometry
from voxkern.kernels.simnets import heuristic
from voxkern.kernels.simnets.config import REVISION, ParameterGradientConfig, PatchConfig
from voxkern.portable.formats import accumulator_dtype, new_tensor
from voxkern.portable.simnets import passes as fallback
from voxkern.portable.simnets.statistics import Statistics, new_statistics
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import Operands, Plan
from voxkern.runtime.settings import tf32_allowed
from voxkern.tuning.exactness import Widen, distinct, inexact_allowance, widened
from voxkern.tuning.fields import DTYPES, FLAG, LAYOUTS, Fields
from voxkern.tuning.interface import Pass, Work
from voxkern.tuning.lookup import config_for
from voxkern.tuning.records import Key, KeyShape, dtype_name, layout_name, register


def key_shape(rank: int) -> KeyShape:
    fields: Fields = {
        **dict.fromkeys(["channels", "instances"], int),
        **{name: [int] * (1 + rank) for name in ("blocks", "strides", "region")},
        **dict.fromkeys(["normalised", "skips_nan"], FLAG),
        "periodic": [FLAG] * (1 + rank),
        "dtype": DTYPES,
        "layout": LAYOUTS,
        "precision": ("ieee", "tf32", "tf32x3"),
    }
    return KeyShape(fields, rank)


SUFFIXES = {2: "", 3: "3d"}  # the suffix of a family's name in a tuning file, by rank
FORMULAS = {"mex": ("logsumexp", "max", "mean"), "similarity": ("L1", "L2")}
for _op, _rank in itertools.product(FORMULAS, SUFFIXES):
    register(
        _op + SUFFIXES[_rank],
        REVISION,
        key_shape(_rank).with_fields(formula=FORMULAS[_op]),
        forward=PatchConfig,
        input_gradient=PatchConfig,
        parameter_gradient=ParameterGradientConfig,
    )

PASS_NAMES = ("forward", "input_gradient", "parameter_gradient")


def precision_for(geometry: PatchGeometry, formula: Formula, dtype: torch.dtype, gpu: Gpu, tf32: bool) -> str:
    """Choose the dots' precision. Half-precision layers multiply float32 values, so `tf32` applies too."""
    if dtype == torch.float64 or not gpu.is_nvidia or not formula.factorises(geometry):
        return "ieee"
    return "tf32" if tf32 else "tf32x3"


@dataclass(frozen=True)
class PatchPass(Pass):
    """A pass of MEX or similarity. The forward maps (input, anchors, gains) to the output and statistics.

    A gradient takes (input, anchors, gains, output gradient, *statistics). A similarity's parameter gradient
    stacks the templates' and the weights' gradients.
    """

    name: str  # one of PASS_NAMES, or "epsilon_gradient"
    geometry: PatchGeometry
    formula: Formula
    dtype: torch.dtype
    precision: str | None  # of the kernels' dots; None if the forward pass can only have run in torch
    input_channels_last: bool
    channels_last: bool  # of the output and the input gradient
    planes: int  # how many per-output statistics are kept
    as_columns: bool = False  # Statistics are [outputs, 1], which marks the torch fallback's order.

    torch_may_win = False  # The torch fallback synchronises with the host.

    @property
    def key(self) -> Key:
        geometry = self.geometry
        size, blocks, strides, _, _, _ = zip(*geometry.axes, strict=True)
        region, periodic = zip(*geometry.regions, strict=True)
        layer = {
            "channels": size[0],
            "instances": geometry.instances,
            "blocks": blocks,
            "strides": strides,
            "region": region,
            "periodic": periodic,
            "formula": self.formula.name,
            "normalised": self.formula.normalised,
            "skips_nan": self.formula.skips_nan,
            "dtype": dtype_name(self.dtype),
            "layout": layout_name(self.input_channels_last, self.channels_last),
            "precision": self.precision,
        }
        family = self.formula.op + SUFFIXES[len(size) - 1]
        return Key.of(f"{family}.{self.name}", layer, geometry.batch, size[1:])

    @property
    def failure_key(self) -> Hashable:
        """The kernels cannot read the statistics of a forward pass that ran in torch."""
        return self.formula.name, self.geometry.anchors_shape, self.dtype

    @property
    def is_tunable(self) -> bool:
        return self.name in PASS_NAMES

    @property
    def is_windowed(self) -> bool:
        """Whether `windowed` runs the pass. Its forward kernel cannot compute a learnt epsilon's slope."""
        is_learnt = self.name == "forward" and self.planes > 2
        return heuristic.is_windowed(self.geometry, self.formula, self.precision) and not is_learnt

    def candidates(self, gpu: Gpu) -> Sequence[Config]:
        if not self.is_tunable:
            return [Config()]
        layer = self.name, self.geometry, self.formula
        if self.is_windowed:
            default = heuristic.windowed_config(*layer[:2], self.precision, self.channels_last, gpu)
        else:
            default = heuristic.default_config(*layer, self.dtype, self.channels_last, gpu)
        return heuristic.candidates(default, *layer)

    def new_results(self, device: torch.device | str) -> list[Tensor]:
        geometry = self.geometry
        if self.name == "forward":
            output = new_tensor(geometry.output_shape, self.dtype, device, self.channels_last)
            return [output, *new_statistics(output, geometry, self.formula, self.planes, self.as_columns)]
        if self.name == "input_gradient":
            return [new_tensor(geometry.input_shape, self.dtype, device, self.channels_last)]
        if self.name == "epsilon_gradient":
            return [new_tensor((), accumulator_dtype(self.dtype), device, False)]
        regions, *rest = geometry.anchors_shape
        return [new_tensor((regions if self.formula.is_mex else 2, *rest), self.dtype, device, False)]

    def layer(self, plan: Plan, operands: Operands, is_windowed: bool = False) -> Any:
        from voxkern.kernels.simnets.layer import BoundLayer

        assert self.precision is not None
        return BoundLayer(
            plan, operands, self.geometry, self.formula, self.precision, self.channels_last, is_windowed
        )

    def build(self, plan: Plan, config: Any, operands: Operands, results: list[Tensor]) -> None:
        from voxkern.kernels.simnets import windowed
        from voxkern.kernels.simnets.forward import forward
        from voxkern.kernels.simnets.input_gradient import input_gradient
        from voxkern.kernels.simnets.parameter_gradient import parameter_gradient

        layer, result = self.layer(plan, operands[:3]), results[0]
        statistics = Statistics(*(results[1:] if self.name == "forward" else operands[4:]))
        if self.name == "epsilon_gradient":
            in_order = operands[3].movedim(1, -1) if self.channels_last else operands[3]
            slope = statistics.slope.view(in_order.shape)
            plan.call(lambda dy, slope: (dy * slope).sum(), in_order, slope, returns=result)
            return
        arguments = [result, statistics] if self.name == "forward" else [operands[3], statistics, result]
        partials = []
        if self.is_windowed:
            launcher, windowed_layer = getattr(windowed, self.name), self.layer(plan, operands[:3], True)
            layer.fallback_flag, *partials = launcher(windowed_layer, *arguments, config)
            config = heuristic.fallback_config(self.name, self.formula)
        launchers: Any = forward, input_gradient, parameter_gradient
        launchers[PASS_NAMES.index(self.name)](layer, *arguments, config, *partials)

    @classmethod
    def in_torch(cls, passes: Sequence[Self], operands: Operands) -> list[list[Tensor]]:
        first, names, kept = passes[0], [pass_.name for pass_ in passes], operands[4:]
        layer = first.geometry, first.formula
        if first.name == "forward" or first.precision is not None:  # kernels order the statistics differently
            forward = replace(first, name="forward", dtype=operands[0].dtype)
            output, *kept = forward.new_results(operands[0].device)
            fallback.forward(operands[:3], output, Statistics(*kept), *layer)
            if first.name == "forward":
                return [[output, *kept]]
        is_mex, wants_tables = first.formula.is_mex, "parameter_gradient" in names
        wants_gains = "epsilon_gradient" in names if is_mex else wants_tables
        wanted = ["input_gradient" in names, wants_tables, wants_gains]
        computed = fallback.backward(operands[3], operands[:3], Statistics(*kept), *layer, wanted)
        gradients = [gradient for gradient in computed if gradient is not None]
        if wants_tables and not is_mex:
            gradients[-2:] = [torch.cat(gradients[-2:])]
        return [[gradient] for gradient in gradients]

    def new_operands(self, device: torch.device | str) -> list[Any]:
        input = new_tensor(self.geometry.input_shape, self.dtype, device, self.input_channels_last)
        anchors = new_tensor(self.geometry.anchors_shape, self.dtype, device, False)
        epsilon = input.new_empty((), dtype=accumulator_dtype(self.dtype))
        operands = [input, anchors, epsilon if self.formula.is_mex else torch.empty_like(anchors)]
        if self.name != "forward":
            operands += replace(self, name="forward").new_results(device)
        return operands

    def prepare_check(
        self, operands: list[Any], gpu: Gpu, generator: torch.Generator, widen: Widen = widened
    ) -> tuple[Tensor, float]:
        for operand in operands[:2] + operands[3:4]:
            distinct(operand).normal_(generator=generator)
        if self.formula.is_mex:
            operands[2].fill_(1)
        else:
            distinct(operands[2]).uniform_(0.5, 2, generator=generator)
        if self.name != "forward":
            forward = replace(self, name="forward")
            operands[4:] = forward.run(config_for(forward, gpu), operands[:3])[1:]
        with tf32_allowed(matmul=False):
            expected = self.in_torch([self], widen(operands))[0][0]
        return expected, inexact_allowance(expected, self.dtype, self.precision == "tf32")

    def prepare_timing(self, operands: Operands, generator: torch.Generator) -> None:
        """Keep the check's operands, which are already realistic."""

    def useful_work(self) -> Work:
        terms = math.prod(self.geometry.output_shape) * self.geometry.taps if self.is_tunable else 0
        unit = self.precision if self.precision in ("tf32", "tf32x3") else "fma"
        return Work(super().useful_work().bytes, 2 * terms, unit)
