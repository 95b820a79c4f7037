"""Implicit GEMM: the portable algorithm for dense and grouped layers. Start with `fprop`.

`variants` says when im2col or col2im rewrites a layer first. `heuristic` chooses the plain tiles,
`multi_tile_configs` the multi-accumulator ones, and `division` divides the work among programs.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from voxkern.kernels.conv.config import ConvConfig, WeightGradientConfig
from voxkern.kernels.conv.igemm import candidates, division, multi_tile_configs, variants
from voxkern.kernels.conv.interface import Algorithm, ConvTensors
from voxkern.kernels.conv.problem import ConvProblem, is_depthwise
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import Plan


class ImplicitGemm(Algorithm):
    name, is_verified = "igemm", True
    config_types: ClassVar = {"fprop": ConvConfig, "dgrad": ConvConfig, "wgrad": WeightGradientConfig}

    def supports(self, problem: ConvProblem) -> bool:
        return not (is_depthwise(problem.geometry) or variants.is_plain_gemm(problem))

    def default_config(self, problem: ConvProblem, gpu: Gpu) -> Any:
        config = multi_tile_configs.default_config(problem, gpu)
        if problem.fusion.coords:
            return multi_tile_configs.with_long_epilogue(config, problem, gpu)
        return config

    def candidates(self, problem: ConvProblem, gpu: Gpu) -> Sequence[Config]:
        _, *neighbours = candidates.around(multi_tile_configs.default_config(problem, gpu), problem, gpu)
        return list(dict.fromkeys([self.default_config(problem, gpu), *neighbours]))

    def fitted_to_size(self, problem: ConvProblem, config: Any, gpu: Gpu) -> Any:
        geometry, default = variants.product(problem), multi_tile_configs.default_config(problem, gpu)
        if config.diagonal and not default.diagonal and geometry.axes[0].output_size == 1:
            return None  # A depth loop would multiply each frame by taps that feed no output.
        config = division.divided(config, problem, gpu)
        if problem.direction == "wgrad":
            return config
        # Tiles that leave SMs idle give way to the heuristic's, which may be smaller or split K.
        enough = min(division.FULL_WAVE * gpu.sm_count, division.count_programs(default, geometry))
        return config if division.count_programs(config, geometry) >= enough else None

    def fitted_to_fusion(self, problem: ConvProblem, config: Any, gpu: Gpu) -> Any:
        # A CoordConv borrows configs only from other CoordConvs, whose epilogue is the same.
        if problem.fusion.coords or multi_tile_configs.has_room_to_fuse(config, problem):
            return multi_tile_configs.with_room_for_parts(config, problem, gpu)
        return self.default_config(problem, gpu)

    def build(self, plan: Plan, problem: ConvProblem, config: Any, tensors: ConvTensors) -> None:
        from voxkern.kernels.conv.igemm.col2im import col2im, with_taps_as_columns

        launcher = self.launchers()[problem.direction]
        if variants.uses_col2im(problem):
            by_tap = with_taps_as_columns(plan, problem, tensors)
            launcher(plan, by_tap, variants.gemm_layer(problem), config)
            col2im(plan, problem, by_tap.result, tensors)
        else:
            launcher(plan, tensors, problem.geometry, config)

    def launchers(self) -> dict[str, Callable[..., None]]:
        from voxkern.kernels.conv.igemm import dgrad, fprop, wgrad

        return {"fprop": fprop.fprop, "dgrad": dgrad.dgrad, "wgrad": wgrad.wgrad}
