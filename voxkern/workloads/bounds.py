"""The time bound of a workload's passes, as the tools ask for it."""

import dataclasses
import logging
from typing import TYPE_CHECKING, Any

from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu
from voxkern.tuning.interface import Pass
from voxkern.workloads import catalogue

if TYPE_CHECKING:
    from voxkern.testing._bound import Estimate

logger = logging.getLogger("voxkern")


def bound(
    name: str, pass_name: str, config: Config | None = None, layout: str = "channels_last", **changes: int
) -> "Estimate":
    """For those who write kernels. `changes` replace fields of the config, by default the heuristic's."""
    from voxkern.testing._bound import H100, estimate_pass  # imports Triton

    (workload,) = catalogue.select(catalogue.built_in(), [name])
    passes = {one.name: one for one in dataclasses.replace(workload, train=True).passes(layout, H100)}
    one = passes[pass_name]
    return estimate_pass(one, dataclasses.replace(config or one.default_config(H100), **changes))


def estimate_for(gpu: Gpu, one: Pass, config: Config, **options: Any) -> "Estimate | None":
    """None on other architectures, whose machine code differs, and if the estimate fails."""
    if gpu.arch != "sm_90":
        return None
    try:
        from voxkern.testing._bound import estimate_pass

        return estimate_pass(one, config, **options)
    except Exception as error:  # the interpreter refuses some kernels that run, and the tools must go on
        logger.warning("voxkern: no estimate for %s with %s: %r", one.key.pass_name, config, error)
        return None


def rough_bound_us(gpu: Gpu, one: Pass, config: Config) -> float | None:
    """From one program of each launch, which is enough to order a search."""
    found = estimate_for(gpu, one, config, samples=1)
    return found.bound_us if found else None
