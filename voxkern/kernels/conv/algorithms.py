"""The convolution algorithms. To add one, give it a folder and a line in this list."""

from voxkern.kernels.conv import bias, depthwise, igemm, pointwise
from voxkern.kernels.conv.interface import Algorithm, ConvTensors
from voxkern.kernels.conv.problem import ConvProblem
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import Plan

ALGORITHMS: list[Algorithm] = [  # In order of preference.
    depthwise.Depthwise(),
    pointwise.Pointwise(),
    igemm.ImplicitGemm(),
    bias.ColumnSum(),
]


def runnable(problem: ConvProblem, gpu: Gpu) -> list[Algorithm]:
    """Return the algorithms that can run the problem. The verified ones lead, so the first is the default."""
    found = [algorithm for algorithm in ALGORITHMS if problem.direction in algorithm.config_types]
    found = [algorithm for algorithm in found if algorithm.can_run(problem, gpu)]
    return sorted(found, key=lambda algorithm: not algorithm.is_verified)


def for_config(problem: ConvProblem, config: Config) -> Algorithm:
    """Return the algorithm that runs the problem with this config."""
    for algorithm in ALGORITHMS:
        if algorithm.config_types.get(problem.direction) is type(config) and algorithm.supports(problem):
            return algorithm
    raise LookupError(f"no algorithm runs {problem} with {config}")


def build(plan: Plan, problem: ConvProblem, config: Config, tensors: ConvTensors) -> None:
    from voxkern.kernels.conv.dgrad import build_dgrad

    algorithm = for_config(problem, config)
    if problem.direction == "dgrad":
        build_dgrad(algorithm, plan, problem, config, tensors)
    else:
        algorithm.build(plan, problem, config, tensors)
