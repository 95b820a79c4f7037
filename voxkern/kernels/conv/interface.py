"""The interface of a convolution algorithm. Importing one must not import Triton."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torch import Tensor

from voxkern.kernels.conv.problem import ConvProblem
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import Plan

if TYPE_CHECKING:
    from voxkern.kernels.conv.fusion import Epilogue
    from voxkern.kernels.conv.operand import Operand


class ConvTensors(NamedTuple):
    """A problem's tensors, with any strides. In a transposed layer, x and dy have already been swapped."""

    x: Sequence["Operand"]  # The concatenated parts that fprop and wgrad read.
    weight: Tensor  # [filter, channel, t, h, w], not yet packed.
    dy: Any  # The Operand that dgrad, wgrad and the bias gradient read.
    result: Tensor  # y, dx, dw or db
    epilogues: Sequence["Epilogue"] = ()
    moments: Tensor | None = None  # [N, C, 2], for fprop to fill.


class Algorithm(ABC):
    name: ClassVar[str]  # Tuning files store it.
    # The config class of each direction that it runs. Algorithms that support the same problem must have
    # different classes, since a config's class selects among them.
    config_types: ClassVar[Mapping[str, type[Config]]]
    is_verified: ClassVar[bool] = False  # Until it has run correctly on a GPU, only the tuner may pick it.
    is_portable: ClassVar[bool] = True  # If it is not, and fails to build, the next algorithm takes over.

    @abstractmethod
    def supports(self, problem: ConvProblem) -> bool:
        """Return whether the kernels compute this problem, with all its fusions."""

    def can_run(self, problem: ConvProblem, gpu: Gpu) -> bool:
        """Return whether the problem can run on this GPU. Kernels that are not portable override this."""
        return self.supports(problem)

    def fits(self, problem: ConvProblem, config: Any, gpu: Gpu) -> bool:
        """Return whether a stored config can run the problem. It may be for other fusions, or edited."""
        return True

    @abstractmethod
    def default_config(self, problem: ConvProblem, gpu: Gpu) -> Any: ...

    def candidates(self, problem: ConvProblem, gpu: Gpu) -> Sequence[Config]:
        """Return the configs for the tuner to try, the default first."""
        return [self.default_config(problem, gpu)]

    def fitted_to_size(self, problem: ConvProblem, config: Any, gpu: Gpu) -> Any:
        """Adapt a config that was measured at another size, or return None if its tiles do not suit."""
        return config

    def fitted_to_fusion(self, problem: ConvProblem, config: Any, gpu: Gpu) -> Any:
        """Adapt a config that was measured with other fusions, so that it leaves registers for these."""
        return config

    @abstractmethod
    def build(self, plan: Plan, problem: ConvProblem, config: Any, tensors: ConvTensors) -> None:
        """Add the steps that pack the operands, in this algorithm's own layout, and fill the results."""
