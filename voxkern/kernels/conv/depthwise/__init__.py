"""Layers whose groups are too small for a tensor-core tile, computed with plain multiply-adds."""

from collections.abc import Sequence
from typing import Any, ClassVar

from voxkern.geometry.conv import ConvGeometry
from voxkern.kernels.conv.depthwise import heuristic
from voxkern.kernels.conv.depthwise.config import DepthwiseConfig, DepthwiseGradientConfig
from voxkern.kernels.conv.interface import Algorithm, ConvTensors
from voxkern.kernels.conv.problem import ConvProblem, is_depthwise
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import Plan


class Depthwise(Algorithm):
    name, is_verified = "depthwise", True
    config_types: ClassVar = {
        "fprop": DepthwiseConfig,
        "dgrad": DepthwiseConfig,
        "wgrad": DepthwiseGradientConfig,
    }

    def supports(self, problem: ConvProblem) -> bool:
        return is_depthwise(problem.geometry)

    def default_config(self, problem: ConvProblem, gpu: Gpu) -> Any:
        choose = heuristic.wgrad_config if problem.direction == "wgrad" else heuristic.fprop_config
        return choose(_largest_launch(problem), problem.dtype, gpu)

    def candidates(self, problem: ConvProblem, gpu: Gpu) -> Sequence[Config]:
        return heuristic.candidates(self.default_config(problem, gpu), _largest_launch(problem))

    def fitted_to_size(self, problem: ConvProblem, config: Any, gpu: Gpu) -> Any:
        geometry = _largest_launch(problem)
        if config.diagonal and geometry.axes[0].output_size == 1:
            return None  # A depth loop would multiply each frame by taps that feed no output.
        return heuristic.divided(config, geometry, gpu)

    def build(self, plan: Plan, problem: ConvProblem, config: Any, tensors: ConvTensors) -> None:
        from voxkern.kernels.conv.depthwise.fprop import dgrad, fprop
        from voxkern.kernels.conv.depthwise.wgrad import wgrad

        launchers: dict[str, Any] = {"fprop": fprop, "dgrad": dgrad, "wgrad": wgrad}
        launchers[problem.direction](plan, tensors, problem.geometry, config)


def _largest_launch(problem: ConvProblem) -> ConvGeometry:
    return problem.geometry.largest_gradient_phase() if problem.direction == "dgrad" else problem.geometry
