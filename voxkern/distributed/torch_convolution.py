"""Makes torch's own convolution raise on a spatial shard where it would be silently wrong.

A sharded model reaches it through `torch.nn.functional`, or a layer that `patch` left. torch exchanges halos
only along a padded last axis. Otherwise it may convolve each shard as if that were the whole volume.
"""

import sys
from typing import Any

from voxkern import _torch


def refuse_wrong_results() -> None:
    """It does nothing in a process that has not imported DTensor."""
    if "torch.distributed.tensor" in sys.modules:
        _torch.check_dtensor_convolutions(_check)


def _check(
    input: Any, weight: Any, _: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, *rest: Any
) -> None:
    for at, placement in enumerate(getattr(input, "placements", ())):
        if not placement.is_shard() or placement.dim < 2 or input.device_mesh.size(at) == 1:
            continue
        dim, taps = placement.dim, weight.shape[-1]
        keeps_size = stride[-1] == 1 and taps == 2 * padding[-1] + 1 > 1 and not transposed
        if dim != input.dim() - 1 or not keeps_size:
            raise NotImplementedError(
                f"torch's own convolution would be wrong on a volume that is sharded on axis {dim}: call "
                "voxkern's, or see why voxkern.patch left this layer"
            )
