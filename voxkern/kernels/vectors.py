"""The widest vector that a thread can load, and the channel padding that allows it."""

import torch

from voxkern.geometry.window import ceil_div, next_power_of_two

VECTOR_BYTES = 16


def padded_channels(channels: int, dtype: torch.dtype) -> int:
    """Round up to whole vectors. Few channels get a shorter vector, so padding never doubles the size."""
    vector = min(VECTOR_BYTES // dtype.itemsize, next_power_of_two(channels))
    return ceil_div(channels, vector) * vector
