"""The bias gradient, which is the same sum for every kind of layer."""

from collections.abc import Sequence
from typing import Any, ClassVar

from voxkern.kernels.conv.config import BiasGradientConfig
from voxkern.kernels.conv.interface import Algorithm, ConvTensors
from voxkern.kernels.conv.problem import ConvProblem
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import Plan

_PROGRAMS_PER_SM = 4


class ColumnSum(Algorithm):
    name, is_verified = "column_sum", True
    config_types: ClassVar = {"bias": BiasGradientConfig}

    def supports(self, problem: ConvProblem) -> bool:
        return True

    def default_config(self, problem: ConvProblem, gpu: Gpu) -> Any:
        return BiasGradientConfig(_PROGRAMS_PER_SM * gpu.sm_count)

    def candidates(self, problem: ConvProblem, gpu: Gpu) -> Sequence[Config]:
        return [BiasGradientConfig(_PROGRAMS_PER_SM * gpu.sm_count * halves // 2) for halves in (2, 1, 4)]

    def build(self, plan: Plan, problem: ConvProblem, config: Any, tensors: ConvTensors) -> None:
        from voxkern.kernels.conv.bias.column_sum import bias_gradient

        bias_gradient(plan, tensors.dy.tensor, tensors.result, config)
