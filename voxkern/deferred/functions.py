"""The torch functions that may be deferred. Any other gets real tensors and runs at once.

Attention is left out. It fuses with nothing, and reads global flags that models set around it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxkern.ops.op import OPS


def _named(*names: str, spaces: tuple[Any, ...] = (torch, F, Tensor)) -> set[Any]:
    found = [getattr(space, name, None) for name in names for space in spaces]
    return {function for function in found if callable(function)}


def _for_each_rank(*names: str) -> list[str]:
    return [f"{name}{rank}d" for name in names for rank in (1, 2, 3)]


def _ours(*names: str) -> set[Any]:
    return {OPS[name].overload for name in names}


CONVOLUTIONS = _named(*_for_each_rank("conv", "conv_transpose"))
CONVOLUTIONS |= _ours("conv3d", "continued_conv3d", "fused_conv3d")
# Models call these on one chunk after another, and the rewrites merge such calls.
CHUNKED = CONVOLUTIONS | _named("group_norm")
CONCATENATIONS = _named("cat", "concat", "concatenate")
# These are deferred even if all their operands are real, since a fusion may begin with them.
STARTERS = CONVOLUTIONS | _ours("norm", "max_pool", "avg_pool", "interpolate")
STARTERS |= _named(
    *("pad", "interpolate", "normalize"),
    *("group_norm", "instance_norm", "batch_norm", *_for_each_rank("max_pool", "avg_pool")),
)
ARITHMETIC = _named(
    *("add", "sub", "mul", "div", "pow", "clamp", "clamp_min", "add_", "sub_", "mul_", "div_", "clamp_"),
    *("__rsub__", "__rdiv__", "__pow__", "__idiv__"),
)
# This is the only deferred call with an integer result. Deferring it lets it fuse with an interpolation.
ARGMAX = _named("argmax")
DEFERRED = STARTERS | CONCATENATIONS | ARITHMETIC | ARGMAX
DEFERRED |= _named(
    # Activations, and the parts of norms that are written by hand.
    *("relu", "relu_", "leaky_relu", "leaky_relu_", "prelu", "silu", "gelu", "elu", "elu_", "mish", "relu6"),
    *("sigmoid", "tanh", "hardtanh", "hardswish", "softmax", "linear", "layer_norm", "rms_norm"),
    *("neg", "abs", "exp", "square", "sqrt", "rsqrt", "sum", "mean", "var", "std"),
    # Copies. A dropout is deferred only when it does nothing.
    *("clone", "contiguous", "to", "type_as", "float", "half", "bfloat16", "double", "zeros_like"),
    *("stack", "repeat", "repeat_interleave", "flip", "dropout", *_for_each_rank("dropout")),
    # Views.
    *("__getitem__", "view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "detach"),
    *("permute", "transpose", "movedim", "expand", "expand_as"),
    *("narrow", "select", "split", "chunk", "unbind"),
)

# These read only their first argument's layout.
QUERIES = _named(
    *("size", "dim", "stride", "numel", "storage_offset", "element_size", "__len__"),
    *("is_contiguous", "is_floating_point", "is_complex"),
    spaces=(torch, Tensor),
)
QUERIES |= {
    getattr(Tensor, name).__get__
    for name in (
        *("shape", "ndim", "dtype", "itemsize", "layout", "device", "is_cuda", "is_cpu", "is_meta"),
        *("is_nested", "is_sparse", "requires_grad", "grad_fn", "grad", "is_leaf"),
    )
}
# A tensor never equals text. Wan's decoder compares each of its caches with "Rep".
COMPARISONS = {Tensor.__eq__, Tensor.__ne__}
