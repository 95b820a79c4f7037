"""Queries that `torch.compile` cannot trace, and so evaluates at compile time.

Import this only when it is needed: `allow_in_graph` loads the compiler, and with it Triton.
"""

from typing import Any

import torch
from torch import Tensor

from voxkern import _inductor, _torch


@torch.compiler.allow_in_graph
def conv_keeps_channels_last(input: Tensor, weight: Tensor, window: tuple[Any, ...]) -> Tensor:
    """Return one element for true and none for false, since a graph function must return a tensor."""
    return input.new_empty(int(_torch.conv_keeps_channels_last(input, weight, window)))


@torch.compiler.assume_constant_result
def is_for_our_back_end() -> bool:
    """Whether voxkern's back end is compiling. It takes torch's own calls, and fuses more than layers can."""
    return getattr(_inductor.current_back_end(), "__module__", None) == "voxkern.graph.backend"
