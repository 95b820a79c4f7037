"""The public `similarity_mex`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from voxkern._errors import ArgumentError
from voxkern.distributed.shards import is_sharded
from voxkern.ops import sharded
from voxkern.ops.library import mixture as library
from voxkern.ops.simnets import checked_mex, checked_similarity, run

_WINDOW = "blocks", "strides", "padding"
_KEYWORDS = {
    "similarity": (
        *(*_WINDOW, "similarity_function", "normalization_term", "normalization_term_fudge"),
        *("ignore_nan_input", "out_of_bounds_value"),
    ),
    "mex": (
        *(*_WINDOW, "num_instances", "softmax_mode", "epsilon", "blocks_out_of_bounds_value"),
        *("blocks_round_down", "use_unshared_regions", "shared_offset_region", "unshared_offset_region"),
    ),
}


def similarity_mex(
    input: Tensor,
    templates: Tensor,
    weights: Tensor,
    offsets: Tensor,
    *,
    similarity: Mapping[str, Any] | None = None,
    mex: Mapping[str, Any] | None = None,
) -> Tensor:
    """`mex(similarity(input, templates, weights, **similarity), offsets, **mex)`.

    Where a block of the MEX is all the templates at one position, as in a mixture of Gaussians, the two are
    fused: the similarity map is not stored, so memory does not grow with the number of templates.
    """
    *operands, first = checked_similarity(input, templates, weights, **_checked("similarity", similarity))
    input, templates, weights = operands
    stand_in = torch.empty((), dtype=input.dtype, device=input.device)
    stand_in = stand_in.expand(first.geometry(input, templates).output_shape)
    _, offsets, epsilon, second = checked_mex(stand_in, offsets, **_checked("mex", mex))
    channels, *spatial = second.geometry(stand_in, offsets).axes
    spans_templates = channels.taps == channels.size and channels.before == 0 and channels.output_size == 1
    if spans_templates and all(axis[1:] == (1, 1, 1, 0, 0) for axis in spatial):
        mixing = library.Mixing(second.region, second.periodic, second.name, second.normalised)
        fused = library.MixtureOperands(input, templates, weights, offsets, epsilon)
        op = sharded.similarity_mex if is_sharded(input) else library.similarity_mex
        return op(fused, mixing, first._replace(planes=0))
    return run(*checked_mex(run(input, templates, weights, first), offsets, **mex or {}))


def _checked(name: str, keywords: Any) -> Mapping[str, Any]:
    if not isinstance(keywords, Mapping) and keywords is not None:
        raise TypeError(
            f"{name} must be a dict of voxkern.{name}'s keywords, but got {type(keywords).__name__}"
        )
    for key in keywords or {}:
        if key not in _KEYWORDS[name]:
            raise ArgumentError(f"{name} may hold {', '.join(_KEYWORDS[name])}, but holds {key!r}")
    return keywords or {}
