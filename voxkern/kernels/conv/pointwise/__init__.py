"""Problems that are one plain GEMM, with no taps in K. They share `igemm`'s configs and its col2im."""

from collections.abc import Callable

from voxkern.kernels.conv.igemm import ImplicitGemm, variants
from voxkern.kernels.conv.problem import ConvProblem


class Pointwise(ImplicitGemm):
    name, is_verified = "pointwise", True

    def supports(self, problem: ConvProblem) -> bool:
        return variants.is_plain_gemm(problem)

    def launchers(self) -> dict[str, Callable[..., None]]:
        from voxkern.kernels.conv.pointwise import fprop, wgrad

        return {"fprop": fprop.fprop, "dgrad": fprop.dgrad, "wgrad": wgrad.wgrad}
