"""Keeps a volume sharded through torch's zero padding, which DTensor would answer by gathering it.

Models such as Wan's decoder pad by hand before each convolution.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxkern import _torch
from voxkern.distributed.shards import Shards
from voxkern.distributed.strips import Reach
from voxkern.distributed.windows import Section, windowed


def keep_shards() -> None:
    """Install the rule. This does nothing in a process that has not imported DTensor."""
    if "torch.distributed.tensor" in sys.modules:
        _torch.override_dtensor_op(torch.ops.aten.constant_pad_nd.default, _padded)


def _padded(volume: Any, sides: list[int], fill: float = 0) -> Any:
    """Return None to leave the call to DTensor. The backward pass comes here too, with negative sides."""
    dim = _spatial_shard(volume)
    if fill or dim is None or len(sides) > 2 * (volume.dim() - 2):
        return None
    at, size = 2 * (volume.dim() - 1 - dim), volume.shape[dim]
    before, after = sides[at : at + 2] or (0, 0)
    if not (before or after) or size + min(before, 0) + min(after, 0) < 1:
        return None

    def inputs_of(outputs: range) -> range:
        return range(outputs[0] - before, outputs[-1] + 1 - before)

    def pad(section: Section) -> Tensor:
        return F.pad(section.inputs[0], [*sides[:at], *section.padding, *sides[at + 2 :]])

    shards, reach = Shards(volume), Reach(size, before + size + after, inputs_of)
    with torch.no_grad():  # Autograd has already recorded the op.
        return shards.joined(windowed(shards, [volume], reach, pad).contiguous(), reach.output_size, False)


def _spatial_shard(volume: Any) -> int | None:
    """Return the one spatial axis that a volume is sharded on, if nothing else but its batch is split."""
    if volume.dim() not in (4, 5) or not volume.numel():
        return None
    match [split for split in volume.placements if not (split.is_replicate() or split.is_shard(0))]:
        case [split] if split.is_shard() and split.dim > 1:
            return int(split.dim)
    return None
