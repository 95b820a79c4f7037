"""Questions that `torch.compile` cannot trace, and so asks while it compiles.

Import this only when it is needed: `allow_in_graph` loads the compiler, and with it Triton.
"""

from typing import Any

import torch
from torch import Tensor

from voxkern import _inductor, _torch


@torch.compiler.allow_in_graph
def conv_keeps_channels_last(input: Tensor, weight: Tensor, window: tuple[Any, ...]) -> Tensor:
    """Only a tensor may come back, so the answer is whether it has an element."""
    return input.new_empty(int(_torch.conv_keeps_channels_last(input, weight, window)))


@torch.compiler.assume_constant_result
def is_for_our_back_end() -> bool:
    """Which takes torch's own calls, and fuses more than a layer can."""
    return getattr(_inductor.current_back_end(), "__module__", None) == "voxkern.graph.backend"
