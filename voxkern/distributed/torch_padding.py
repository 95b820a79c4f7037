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
    if fill or not _is_shardable(volume) or len(sides) > 2 * (volume.dim() - 2):
        return None
    shards = Shards(volume)
    sides = [*sides, *[0] * (2 * (volume.dim() - 2) - len(sides))]
    at, size = 2 * (volume.dim() - 1 - shards.dim), volume.shape[shards.dim]
    before, after = sides[at : at + 2]
    if size + min(before, 0) + min(after, 0) < 1:
        return None

    def inputs_of(outputs: range) -> range:
        return range(outputs[0] - before, outputs[-1] + 1 - before)

    def pad(section: Section) -> Tensor:
        return F.pad(section.inputs[0], [*sides[:at], *section.padding, *sides[at + 2 :]])

    reach = Reach(size, before + size + after, inputs_of)
    with torch.no_grad():  # Autograd has already recorded the op.
        return shards.joined(windowed(shards, [volume], reach, pad).contiguous(), reach.output_size, False)


def _is_shardable(volume: Any) -> bool:
    """Whether it is a batch of images or volumes, split along at most the batch and one spatial axis."""
    splits = [split for split in volume.placements if not (split.is_replicate() or split.is_shard(0))]
    is_spatial = len(splits) <= 1 and all(split.is_shard() and split.dim > 1 for split in splits)
    return bool(is_spatial and volume.dim() in (4, 5) and volume.numel())
