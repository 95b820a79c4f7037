"""The time bound of a built-in workload's pass, for those who write kernels. It needs Triton."""

import dataclasses

from voxkern.runtime.config import Config
from voxkern.testing._bound import H100, Estimate, estimate_pass
from voxkern.workloads import catalogue


def bound(
    name: str, pass_name: str, config: Config | None = None, layout: str = "channels_last", **changes: int
) -> Estimate:
    """`changes` replace fields of the config, which by default is the heuristic's."""
    (workload,) = catalogue.select(catalogue.built_in(), [name])
    passes = {one.name: one for one in dataclasses.replace(workload, train=True).passes(layout, H100)}
    one = passes[pass_name]
    return estimate_pass(one, dataclasses.replace(config or one.default_config(H100), **changes))
