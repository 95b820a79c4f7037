"""The public SimNets functions."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from voxkern._errors import ArgumentError
from voxkern.distributed.shards import check_shards, is_sharded
from voxkern.geometry import arguments
from voxkern.geometry.formula import Formula
from voxkern.geometry.simnets import SPATIAL_NAMES, PatchGeometry, mex_geometry, similarity_geometry, spatial
from voxkern.ops import sharded, tensors
from voxkern.ops.autocast import autocast
from voxkern.ops.checked import checked_once
from voxkern.ops.library.simnets import PatchSettings, simnet
from voxkern.portable.formats import accumulator_dtype
from voxkern.portable.simnets.statistics import kept_planes
from voxkern.runtime import dispatch

_Value = TypeVar("_Value")
_Fields: TypeAlias = tuple[Tensor, Tensor, Tensor, PatchSettings]  # the arguments of the `simnet` op

# Beyond these, epsilon times a distance leaves float32's range, and the limit is as good as exact.
_TINY_EPSILON = 1e-30
_HUGE_EPSILON = 1e30


def mex(
    input: Tensor,
    offsets: Tensor,
    num_instances: int | None = None,
    softmax_mode: bool | None = False,
    padding: Sequence[int] | None = (0,),
    strides: Sequence[int] | None = (1,),
    blocks: Sequence[int] | None = None,
    epsilon: float | Tensor | None = 1.0,
    blocks_out_of_bounds_value: float | None = 0.0,
    blocks_round_down: bool | None = True,
    use_unshared_regions: bool | None = True,
    shared_offset_region: int | Sequence[int] | None = (-1,),
    unshared_offset_region: int | Sequence[int] | None = (-1,),
) -> Tensor:
    """Compute the MEX of each block: log(mean(exp(epsilon * (x + offsets)))) / epsilon.

    Blocks slide over the channels as well as the height and the width. None means an option's default.
    For a volume, every tuple of sizes below also has a d, before its h.

    Args:
        input: (N, C, H, W) or (N, C, D, H, W), with any strides.
        offsets: (regions, instances, *blocks). `mex_offsets_shape` gives the shape.
        num_instances: checked against `offsets`, if given.
        softmax_mode: take the sum in place of the mean.
        padding: (c, h, w), on both sides; (h, w) means (0, h, w), and (n,) means (n, n, n).
        strides: (c, h, w); (h, w) means (-1, h, w), (n,) means (n, n, n), and -1 the input's size.
        blocks: given like `strides`. Checked against `offsets`, if given.
        epsilon: any number: inf gives the maximum, -inf the minimum and 0 the mean. Or a tensor of one
            element, which gets a gradient and has the same limits.
        blocks_out_of_bounds_value: the value of taps outside the input. They are ordinary terms.
        blocks_round_down: False keeps a last block that overhangs the padded input.
        use_unshared_regions: which of the next two arguments divides the output among the offsets.
        shared_offset_region: the (c, h, w) size of tiles of outputs that share offsets.
        unshared_offset_region: the (c, h, w) period at which offsets repeat. In both, (size,) means
            (-1, size, size), and -1 the whole axis.

    Returns:
        (N, instances * C', H', W'), with instance m at channel position c in channel m * C' + c.
    """
    window = padding, strides, blocks, epsilon, blocks_out_of_bounds_value, blocks_round_down
    regions = use_unshared_regions, shared_offset_region, unshared_offset_region
    return run(*checked_mex(input, offsets, num_instances, softmax_mode, *window, *regions))


def checked_mex(
    input: Tensor,
    offsets: Tensor,
    num_instances: Any = None,
    softmax_mode: Any = None,
    padding: Any = None,
    strides: Any = None,
    blocks: Any = None,
    epsilon: Any = None,
    blocks_out_of_bounds_value: Any = None,
    blocks_round_down: Any = None,
    use_unshared_regions: Any = None,
    shared_offset_region: Any = None,
    unshared_offset_region: Any = None,
) -> _Fields:
    input = checked_input(input)
    offsets = _checked_table("offsets", offsets, ("regions", "instances", "c"), input)
    formula, gain = _mex_formula(epsilon, softmax_mode, blocks_out_of_bounds_value, input)
    arguments.check_fits("blocks_out_of_bounds_value", formula.outside, gain.dtype)
    layer = (
        tuple(input.shape),
        offsets.shape[1] if num_instances is None else num_instances,
        tuple(offsets.shape[2:]) if blocks is None else blocks,
        padding,
        strides,
        blocks_round_down,
        use_unshared_regions,
        shared_offset_region,
        unshared_offset_region,
    )
    geometry = checked_once(_mex_geometry, (), layer)
    if offsets.shape != geometry.anchors_shape:
        raise ArgumentError(
            f"offsets must have shape {geometry.anchors_shape}, as (regions, instances, *blocks), but has "
            f"{tuple(offsets.shape)}. The {geometry.positions} output positions fall into {geometry.groups} "
            "regions by axis; use_unshared_regions=False gives them all one"
        )
    return _fields(input, offsets, gain, geometry, formula, tensors.is_channels_last(input))


def mex_offsets_shape(
    input_shape: Sequence[int],
    num_instances: int,
    blocks: Sequence[int] | None,
    padding: Sequence[int] | None = (0,),
    strides: Sequence[int] | None = (1,),
    blocks_round_down: bool | None = True,
    use_unshared_regions: bool | None = True,
    shared_offset_region: int | Sequence[int] | None = (-1,),
    unshared_offset_region: int | Sequence[int] | None = (-1,),
) -> tuple[int, ...]:
    """Return the shape of `mex`'s offsets for an input of (C, H, W), (N, C, H, W) or (N, C, D, H, W)."""
    sizes = arguments.listed(input_shape)
    if len(sizes) not in (3, 4, 5):
        raise ArgumentError(
            f"input_shape must be (N, C, H, W) or (C, H, W), or a volume's (N, C, D, H, W), "
            f"but got {input_shape!r}"
        )
    shape = 1, *arguments.integers("input_shape", sizes[len(sizes) > 3 :], minimum=1)
    window = blocks, padding, strides, blocks_round_down
    regions = use_unshared_regions, shared_offset_region, unshared_offset_region
    return _mex_geometry(shape, num_instances, *window, *regions).anchors_shape


def similarity(
    input: Tensor,
    templates: Tensor,
    weights: Tensor,
    similarity_function: str | None = "L2",
    blocks: int | Sequence[int] | None = None,
    strides: int | Sequence[int] | None = 2,
    padding: int | Sequence[int] | None = 0,
    normalization_term: bool | None = False,
    normalization_term_fudge: float | None = 0.001,
    ignore_nan_input: bool | None = False,
    out_of_bounds_value: float | None = 0.0,
) -> Tensor:
    """Compute minus the weighted distance from each patch to each template. None means an option's default.

    For a volume, every tuple of sizes below also has a d, before its h.

    Args:
        input: (N, C, H, W) or (N, C, D, H, W), with any strides.
        templates: (instances, C, h, w).
        weights: shaped like `templates`, and used as they are, whatever their sign.
        similarity_function: "L1" for -sum(w * |x - t|), or "L2" for -sum(w * (x - t)^2).
        blocks: (h, w). Checked against `templates`, if given.
        strides: (h, w). The default is 2, not 1.
        padding: (h, w), on both sides.
        normalization_term: make L2 the log-density of a Gaussian whose precisions are the weights.
        normalization_term_fudge: added to the weights inside that density's logarithm.
        ignore_nan_input: marginalise the density over taps that are NaN.
        out_of_bounds_value: the value of taps outside the input. It may be NaN.

    Returns:
        (N, instances, H', W'). It is channels-last if the input or the templates are.
    """
    window = similarity_function, blocks, strides, padding
    density = normalization_term, normalization_term_fudge, ignore_nan_input, out_of_bounds_value
    return run(*checked_similarity(input, templates, weights, *window, *density))


def checked_similarity(
    input: Tensor,
    templates: Tensor,
    weights: Tensor,
    similarity_function: Any = None,
    blocks: Any = None,
    strides: Any = None,
    padding: Any = None,
    normalization_term: Any = None,
    normalization_term_fudge: Any = None,
    ignore_nan_input: Any = None,
    out_of_bounds_value: Any = None,
) -> _Fields:
    input = checked_input(input)
    templates = _checked_table("templates", templates, ("instances", "C"), input)
    weights = _checked_table("weights", weights, ("instances", "C"), input)
    if weights.shape != templates.shape:
        raise ArgumentError(
            f"weights must have the templates' shape, {tuple(templates.shape)}, "
            f"but has {tuple(weights.shape)}"
        )
    if blocks is not None and spatial("blocks", blocks, input.dim() - 2, 1) != tuple(templates.shape[2:]):
        raise ArgumentError(
            f"blocks must be the templates' size, {tuple(templates.shape[2:])}, but got {blocks!r}"
        )
    density = normalization_term, normalization_term_fudge, ignore_nan_input
    formula = similarity_formula(similarity_function, *density, out_of_bounds_value)
    arguments.check_fits("out_of_bounds_value", formula.outside, accumulator_dtype(input.dtype))
    window = or_default(strides, 2), or_default(padding, 0)
    layer = tuple(input.shape), tuple(templates.shape), *window
    geometry = checked_once(similarity_geometry, (), layer)
    channels_last = tensors.is_channels_last(input) or tensors.is_channels_last(templates)
    return _fields(input, templates.unsqueeze(0), weights.unsqueeze(0), geometry, formula, channels_last)


def run(input: Tensor, anchors: Tensor, gains: Tensor, settings: PatchSettings) -> Tensor:
    return (sharded.simnet if is_sharded(input) else simnet)(input, anchors, gains, settings)[0]


def _mex_geometry(
    input_shape: Sequence[int],
    num_instances: int,
    blocks: Sequence[int] | None,
    padding: Sequence[int] | None,
    strides: Sequence[int] | None,
    round_down: bool | None,
    unshared: bool | None,
    shared_region: int | Sequence[int] | None,
    unshared_region: int | Sequence[int] | None,
) -> PatchGeometry:
    unshared = arguments.flag("use_unshared_regions", unshared, True)
    unused = (
        ("shared_offset_region", shared_region) if unshared else ("unshared_offset_region", unshared_region)
    )
    arguments.integers(unused[0], or_default(unused[1], -1))
    return mex_geometry(
        input_shape,
        num_instances,
        or_default(blocks, (1,)),
        or_default(padding, (0,)),
        or_default(strides, (1,)),
        arguments.flag("blocks_round_down", round_down, True),
        unshared,
        or_default(unshared_region if unshared else shared_region, -1),
    )


def or_default(value: _Value | None, default: _Value) -> _Value:
    return default if value is None else value


def _fields(
    input: Tensor,
    anchors: Tensor,
    gains: Tensor,
    geometry: PatchGeometry,
    formula: Formula,
    channels_last: bool,
) -> _Fields:
    wanted = [torch.is_grad_enabled() and operand.requires_grad for operand in (input, anchors, gains)]
    settings = PatchSettings(
        [axis.stride for axis in geometry.axes],
        [side for axis in geometry.axes for side in (axis.before, axis.after)],
        [regions.size for regions in geometry.regions],
        [regions.periodic for regions in geometry.regions],
        *formula,
        kept_planes(geometry, formula, wanted),
        channels_last,
        dispatch.current_choice(),
        shows_order=True,
    )
    return input, anchors, gains, settings


def similarity_formula(
    function: str | None,
    normalised: bool | None,
    fudge: float | None,
    skips_nan: bool | None,
    outside: float | None,
) -> Formula:
    function = "L2" if function is None else function
    normalised = arguments.flag("normalization_term", normalised, False)
    skips_nan = arguments.flag("ignore_nan_input", skips_nan, False)
    if not isinstance(function, str) or function not in ("L1", "L2"):
        raise ArgumentError(f"similarity_function must be 'L1' or 'L2', but got {function!r}")
    if normalised and function == "L1":
        raise ArgumentError("normalization_term=True needs similarity_function='L2', but got 'L1'")
    if skips_nan and not normalised:
        raise ArgumentError(
            "ignore_nan_input=True needs normalization_term=True: only a density has marginals"
        )
    outside = 0.0 if outside is None else arguments.number("out_of_bounds_value", outside)
    fudge = 0.001 if fudge is None else arguments.finite_number("normalization_term_fudge", fudge)
    return Formula(function, normalised, outside, skips_nan, fudge)


def mex_formula(
    epsilon: float | None, softmax_mode: bool | None, outside: float | None
) -> tuple[Formula, float]:
    """Return the formula for a numeric epsilon, and the gain that the op takes in its place."""
    epsilon = 1.0 if epsilon is None else arguments.number("epsilon", epsilon)
    outside = 0.0 if outside is None else arguments.number("blocks_out_of_bounds_value", outside)
    softmax_mode = arguments.flag("softmax_mode", softmax_mode, False)
    if epsilon != epsilon:
        raise ArgumentError("epsilon must be a number or infinite, but got nan")
    if abs(epsilon) > _HUGE_EPSILON:
        return Formula("max", False, outside), 1.0 if epsilon > 0 else -1.0
    if abs(epsilon) >= _TINY_EPSILON:
        return Formula("logsumexp", not softmax_mode, outside), epsilon
    if softmax_mode:
        raise ArgumentError(
            f"epsilon must be at least {_TINY_EPSILON} from 0 with softmax_mode=True, which has no limit "
            f"there, but got {epsilon}"
        )
    return Formula("mean", True, outside), 1.0


def _mex_formula(
    epsilon: float | Tensor | None, softmax_mode: bool | None, outside: float | None, input: Tensor
) -> tuple[Formula, Tensor]:
    dtype = accumulator_dtype(input.dtype)
    if not isinstance(epsilon, Tensor):
        formula, gain = mex_formula(epsilon, softmax_mode, outside)
        return formula, torch.full((), gain, dtype=dtype, device=input.device)
    tensors.check_is_dense("epsilon", epsilon)
    tensors.check_is_real("epsilon", epsilon)
    if epsilon.numel() != 1 or epsilon.device != input.device:
        raise ArgumentError(
            f"epsilon must be a number, or a tensor of one element on {input.device}, but has shape "
            f"{tuple(epsilon.shape)} and is on {epsilon.device}"
        )
    formula, _ = mex_formula(1.0, softmax_mode, outside)
    # Reading epsilon would synchronise, so it is clamped on the device to where the formula gives the limit.
    # Softmax mode has no limit at 0, so there NaN replaces the error that a numeric epsilon raises.
    epsilon = epsilon.reshape(()).to(dtype).clamp(-_HUGE_EPSILON, _HUGE_EPSILON)
    nudge = 2 * _TINY_EPSILON if formula.normalised else torch.nan
    return formula, torch.where(epsilon.abs() < _TINY_EPSILON, epsilon + nudge, epsilon)


def checked_input(input: Any, name: str = "input") -> Tensor:
    tensors.check_is_dense(name, input)
    check_shards(input)
    if input.dim() not in (4, 5):
        raise ArgumentError(
            f"{name} must be (N, C, H, W) or (N, C, D, H, W), but has shape {tuple(input.shape)}"
        )
    tensors.check_is_real(name, input)
    return autocast(input)


def _checked_table(name: str, table: Tensor, axes: tuple[str, ...], input: Tensor) -> Tensor:
    tensors.check_is_dense(name, table)
    if table.dim() != len(axes) + input.dim() - 2 or table.numel() == 0:
        raise ArgumentError(
            f"{name} must be ({', '.join(axes)}, {SPATIAL_NAMES[input.dim() - 2]}) and not empty, "
            f"for an input of shape {tuple(input.shape)}, but has shape {tuple(table.shape)}"
        )
    table = autocast(table)
    tensors.check_matches_input(name, table, input)
    return table
