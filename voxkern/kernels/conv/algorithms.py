"""The convolution algorithms. To add one, give it a folder and a line in this list."""

from collections.abc import Iterator

from voxkern.kernels.conv import bias, depthwise, igemm, pointwise, sm90
from voxkern.kernels.conv.interface import Algorithm, ConvTensors
from voxkern.kernels.conv.problem import ConvProblem
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu
from voxkern.runtime.plan import Plan

ALGORITHMS: list[Algorithm] = [  # In order of preference.
    depthwise.Depthwise(),
    pointwise.Pointwise(),
    igemm.ImplicitGemm(),
    sm90.Narrow(),
    sm90.Wide(),
    sm90.Wgrad(),
    bias.ColumnSum(),
]


def runnable(problem: ConvProblem, gpu: Gpu) -> Iterator[Algorithm]:
    """Yield the algorithms that can run the problem. The verified ones lead, so the first is the default."""
    for algorithm in sorted(ALGORITHMS, key=lambda algorithm: not algorithm.is_verified):
        if problem.direction in algorithm.config_types and algorithm.can_run(problem, gpu):
            yield algorithm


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
