"""Makes torch's own convolution raise on a spatial shard, where it would be silently wrong.

A sharded model reaches it through `torch.nn.functional`, or a layer that `patch` left. torch 2.11 exchanges
halos only along the last axis. 2.13 and 2.14 return one shard's result as if it were the whole volume's.
"""

import sys
from typing import Any

from voxkern import _torch


def refuse_spatial_shards() -> None:
    """Install the check. This does nothing in a process that has not imported DTensor."""
    if "torch.distributed.tensor" in sys.modules:
        _torch.check_dtensor_convolutions(_check)


def _check(input: Any) -> None:
    for at, placement in enumerate(getattr(input, "placements", ())):
        if placement.is_shard() and placement.dim > 1 and input.device_mesh.size(at) > 1:
            raise NotImplementedError(
                f"torch's own convolution can be wrong on a volume that is sharded on axis {placement.dim}: "
                "call voxkern's, or see why voxkern.patch left this layer"
            )
