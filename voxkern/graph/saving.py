"""Which tensors a fused op may save for its backward pass, beyond those that eager torch saves.

Eager torch saves a padded or concatenated copy, so the model is free to overwrite the original afterwards, as
it does a cache of frames. A convolution that folds the copy away saves the original.
"""

from typing import Any

from torch import Tensor
from torch.fx import Node

from voxkern import _torch
from voxkern.graph.nodes import example, is_size, is_view, only_reads, shares_memory


def may_save(layer: Node, *operands: Node) -> bool:
    """Whether `layer` has no backward pass, or nothing can change these operands before that runs.

    The caller holds the graph's inputs and outputs, so those and their views can always change.
    """
    if not example(layer).requires_grad:
        return True
    aliases = [node for node in layer.graph.nodes if any(shares_memory(node, one) for one in operands)]
    later_readers = [reader for alias in aliases for reader in alias.users if reader > layer]
    return all(alias.op not in ("placeholder", "get_attr") for alias in aliases) and all(
        only_reads(reader) or is_view(reader) or is_size(reader) for reader in later_readers
    )


def may_save_parameter(layer: Node, parameter: Any) -> bool:
    """A weaker rule for a bias or a gain, which is usually an input: the graph itself must not change it."""
    value = example(parameter)
    return not (example(layer).requires_grad and isinstance(value, Tensor) and _torch.version(value))
