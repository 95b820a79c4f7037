"""Convolution on halo tiles for Hopper, in Gluon. Start with `narrow`, then `tile` and `main_loop`.

An implicit GEMM loads its input again for each tap, and Triton drains the tensor cores between dots that
feed each other. These kernels copy a tile and its halo once, a whole step ahead, and keep wgmma in flight.
"""

import functools
import importlib
import logging
from collections.abc import Sequence
from typing import Any, ClassVar

from voxkern.kernels.conv.interface import Algorithm, ConvTensors
from voxkern.kernels.conv.problem import ConvProblem
from voxkern.kernels.conv.sm90.config import NarrowConfig, WgradConfig, WideConfig
from voxkern.kernels.conv.sm90.layer import is_supported, layer_of
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import Plan

logger = logging.getLogger("voxkern")


@functools.cache
def _can_import_kernels() -> bool:
    """Gluon is experimental, so a later Triton may move or rename any of it."""
    try:
        for module in "fprop", "wgrad":
            importlib.import_module(f"{__name__}.{module}")
    except (ImportError, AttributeError, TypeError) as error:
        logger.info("the Hopper kernels are not used, since they cannot be imported: %r", error)
        return False
    return True


class _OnHaloTiles(Algorithm):
    is_portable = False

    def supports(self, problem: ConvProblem) -> bool:
        return is_supported(problem)

    def can_run(self, problem: ConvProblem, gpu: Gpu) -> bool:
        if gpu.arch != "sm_90" or gpu.is_interpreted or not self.supports(problem):
            return False
        return _can_import_kernels() and bool(self.candidates(problem, gpu))

    def fits(self, problem: ConvProblem, config: Any, gpu: Gpu) -> bool:
        from voxkern.kernels.conv.sm90.candidates import fits

        return fits(layer_of(problem), config, gpu)

    def default_config(self, problem: ConvProblem, gpu: Gpu) -> Any:
        return self.candidates(problem, gpu)[0]

    def candidates(self, problem: ConvProblem, gpu: Gpu) -> Sequence[Config]:
        from voxkern.kernels.conv.sm90.candidates import ranked

        return ranked(layer_of(problem), self.config_types[problem.direction], gpu)

    def build(self, plan: Plan, problem: ConvProblem, config: Any, tensors: ConvTensors) -> None:
        from voxkern.kernels.conv.sm90 import fprop, wgrad

        (wgrad.build if problem.direction == "wgrad" else fprop.build)(plan, problem, config, tensors)


class Narrow(_OnHaloTiles):
    name = "sm90_narrow"
    config_types: ClassVar = {"fprop": NarrowConfig, "dgrad": NarrowConfig}

    def supports(self, problem: ConvProblem) -> bool:
        return is_supported(problem) and layer_of(problem).has_diagonal


class Wide(_OnHaloTiles):
    name = "sm90_wide"
    config_types: ClassVar = {"fprop": WideConfig, "dgrad": WideConfig}


class Wgrad(_OnHaloTiles):
    name = "sm90_wgrad"
    config_types: ClassVar = {"wgrad": WgradConfig}
