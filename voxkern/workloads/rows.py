"""Parses a layer's row in a shapes file: its fields, their defaults and their checks."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

import torch

from voxkern._errors import ArgumentError
from voxkern.geometry import activation, arguments, simnets
from voxkern.geometry.axes import NamedAxes
from voxkern.geometry.conv import (
    MAX_PARTS,
    causal_geometry,
    conv_geometry,
    parse_upsample,
    transposed_geometry,
)
from voxkern.geometry.pool import pool_geometry
from voxkern.geometry.window import Axis
from voxkern.ops.activation import checked_activation
from voxkern.workloads import limits
from voxkern.workloads.causal import CausalLayer
from voxkern.workloads.conv import ConvLayer
from voxkern.workloads.coords import CoordLayer
from voxkern.workloads.fused import FusedLayer
from voxkern.workloads.interpolate import ArgmaxLayer, InterpolationLayer
from voxkern.workloads.norm import NormLayer
from voxkern.workloads.pool import PoolLayer
from voxkern.workloads.simnets import MexLayer, MixtureLayer, PatchLayer, SimilarityLayer
from voxkern.workloads.transposed import TransposedLayer

DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}

_MAX_CHARACTERS = 200  # per value, so that any message can quote it, and any number fits a float
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")  # controls, line breaks, surrogates

_INTERPOLATIONS = {"interpolate": InterpolationLayer, "interpolate_argmax": ArgmaxLayer}
_REQUIRED = dataclasses.MISSING
_COMMON = {"name": "", "group": "custom", "op": "conv3d", "dtype": "float16", "train": True}
_CONV = {
    **dict.fromkeys(["input", "out_channels", "kernel"], _REQUIRED),
    **{"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "padding_mode": "zeros", "bias": True},
}
_FUSED = {"parts": None, "upsample": None, "residual": False, "activation": None}
_POOL = {"input": _REQUIRED, "kernel": _REQUIRED, "stride": None, "padding": 0, "ceil_mode": False}
_NORM = {"input": _REQUIRED, "activation": "none", "residual": False, "num_slopes": 1}
_NORMS = {
    "instance_norm": _NORM,
    "group_norm": _NORM | {"num_groups": _REQUIRED},
    "batch_norm": _NORM | {"training": True},
    "channel_rms_norm": _NORM,
}
_ANY_RANK = {"mex": {"strides": [1], "padding": [0]}, "similarity": {"strides": [2], "padding": [0]}}
_PATCH_LAYERS: dict[str, type[PatchLayer]] = {
    "mex": MexLayer,
    "similarity": SimilarityLayer,
    "similarity_mex": MixtureLayer,
}
_FIELDS: dict[str, dict[str, Any]] = {
    "conv3d": _CONV | _FUSED,
    "conv_transpose3d": _CONV | {"output_padding": 0},
    "causal_conv3d": _CONV | {"time_padding_mode": "zeros", "cache": False},
    "coord_conv3d": _CONV | {"radius": False},
    "max_pool3d": _POOL | {"dilation": 1},
    "avg_pool3d": _POOL | {"count_include_pad": True, "divisor_override": None},
    **_NORMS,
    **{
        op: {field.name: field.default for field in dataclasses.fields(kind)}
        for op, kind in _INTERPOLATIONS.items()
    },
    **{
        op: {field.name: field.default for field in dataclasses.fields(kind)}
        | _ANY_RANK[op.removesuffix("_mex")]
        for op, kind in _PATCH_LAYERS.items()
    },
}
OPS = tuple(_FIELDS)


def completed(row: Any) -> dict[str, Any]:
    """Check the row's field names and choices, and return it with the defaults filled in."""
    if not isinstance(row, dict):
        raise ArgumentError(
            f"a layer must be an object with input, out_channels, kernel, but got {row!r:.60}"
        )
    for name, value in row.items():
        if len(repr(value)) > _MAX_CHARACTERS:
            raise ArgumentError(f"{name!r:.60} must have a value of at most {_MAX_CHARACTERS} characters")
        if name in ("name", "group") and _NOT_TEXT.search(str(value)):
            raise ArgumentError(f"{name} must be one line with no control characters, but got {value!r}")
    _check_choice(row, "op", OPS)
    _check_choice(row, "dtype", tuple(DTYPES))
    fields = _FIELDS[row.get("op", _COMMON["op"])] | _COMMON
    if row.get("op") == "interpolate_argmax":  # It has no gradient.
        _check_choice(row, "train", (False,))
        fields["train"] = False
    flags = [name for name in row if isinstance(fields.get(name), bool)]
    for name in flags:
        _check_choice(row, name, (True, False))
    if unknown := [name for name in row if name not in fields]:
        raise ArgumentError(f"{unknown[0]!r:.60} is not one of the fields: {', '.join(fields)}")
    if missing := [name for name, default in fields.items() if default is _REQUIRED and name not in row]:
        raise ArgumentError(f"{missing[0]} is missing")
    return fields | row | {name: bool(row[name]) for name in flags}  # 1.0 passes for true


def layer_of(row: dict[str, Any]) -> ConvLayer | NormLayer | PatchLayer | PoolLayer | InterpolationLayer:
    if row["op"] in _NORMS:
        return _norm_layer(row)
    if row["op"] in _INTERPOLATIONS:
        return _interpolation_layer(row)
    layer: ConvLayer | PatchLayer | PoolLayer
    if row["op"] in _PATCH_LAYERS:
        layer = _patch_layer(row)
    else:
        limits.check_span(*(arguments.per_axis(name, row.get(name, 1), 3) for name in ("kernel", "dilation")))
        layer = _pool_layer(row) if row["op"] in ("max_pool3d", "avg_pool3d") else _conv_layer(row)
    limits.check_layer(layer)
    return layer


def _check_choice(row: dict[str, Any], name: str, allowed: tuple[Any, ...]) -> None:
    if name in row and row[name] not in allowed:
        raise ArgumentError(f"{name} must be one of {json.dumps(allowed)}, but got {json.dumps(row[name])}")


def _input_shape(row: dict[str, Any], dims: int, description: str) -> tuple[int, ...]:
    if not isinstance(row["input"], list) or len(row["input"]) != dims:
        raise ArgumentError(f"input must be the {description}, but got {row['input']!r}")
    return arguments.per_axis("input", row["input"], dims)


def _conv_layer(row: dict[str, Any]) -> ConvLayer:
    shape = _input_shape(row, 5, "five sizes N, C, D, H and W")
    filters, groups = (arguments.positive_integer(name, row[name]) for name in ("out_channels", "groups"))
    if shape[1] % groups:
        raise ArgumentError(f"groups={groups} must divide the {shape[1]} input channels")
    kernel = arguments.per_axis("kernel", row["kernel"], 3)
    stride, dilation = (arguments.per_axis(name, row[name], 3) for name in ("stride", "dilation"))
    mode = tuple(row["padding_mode"]) if isinstance(row["padding_mode"], list) else row["padding_mode"]
    bare = ConvLayer(shape, filters, kernel, stride, ((0, 0),) * 3, dilation, groups, mode)
    window = bare.weight, stride, row["padding"], dilation, groups, bare.padding_mode
    if row["op"] == "conv_transpose3d":
        return _transposed_layer(row, bare)
    if any(row.get(name, default) != default for name, default in _FUSED.items()):
        return _fused_layer(row, bare)
    if row["op"] == "causal_conv3d":
        time, *plane = causal_geometry(shape, *window, row["time_padding_mode"]).axes
        frames = shape[2] + (time.span - 1) * row["cache"]
        input = *shape[:2], frames, *shape[3:]
        fields: dict[str, Any] = vars(bare) | {"input": input, "padding": _pairs(plane)}
        return CausalLayer(**fields, time_padding_mode=row["time_padding_mode"], cache=row["cache"])
    layer = dataclasses.replace(bare, padding=_pairs(conv_geometry(shape, *window).axes))
    if row["op"] == "coord_conv3d":
        _check_choice(row, "groups", (1,))
        return CoordLayer(**vars(layer), radius=row["radius"])
    return layer


def _fused_layer(row: dict[str, Any], bare: ConvLayer) -> FusedLayer:
    parts, upsample = row["parts"] or [], parse_upsample(row["upsample"], 3, NamedAxes(None, None))
    if not isinstance(parts, list) or (parts and not 2 <= len(parts) <= MAX_PARTS):
        raise ArgumentError(f"parts must be a list of 2 to {MAX_PARTS} channel counts, but got {parts!r}")
    counts = tuple(arguments.positive_integer("parts", count) for count in parts)
    if counts and (sum(counts) != bare.input[1] or bare.groups > 1):
        raise ArgumentError(f"parts must add up to the {bare.input[1]} channels of a layer with one group")
    checked_activation(row["activation"])
    window = bare.stride, row["padding"], bare.dilation, bare.groups, bare.padding_mode
    padding = _pairs(conv_geometry(bare.input, bare.weight, *window, upsample=upsample).axes)
    fields: dict[str, Any] = vars(bare) | {"padding": padding, "parts": counts, "upsample": upsample}
    return FusedLayer(**fields, residual=row["residual"], activation=row["activation"])


def _transposed_layer(row: dict[str, Any], bare: ConvLayer) -> TransposedLayer:
    _check_choice(row, "padding_mode", ("zeros",))
    if bare.filters % bare.groups:
        raise ArgumentError(f"groups={bare.groups} must divide the {bare.filters} output channels")
    layer = TransposedLayer(**vars(bare))
    window = bare.stride, row["padding"], row["output_padding"], bare.dilation, bare.groups
    axes = transposed_geometry(layer.input, layer.weight, *window).axes
    # Express as much as possible as output padding, which torch takes without a copy.
    extras = tuple(
        min(max(axis.before - axis.after, 0), max(axis.stride, axis.dilation) - 1) for axis in axes
    )
    padding = tuple((axis.before, axis.after + extra) for axis, extra in zip(axes, extras, strict=True))
    layer = dataclasses.replace(layer, padding=padding, output_padding=extras)
    _ = layer.geometry  # Raises for bad arguments.
    return layer


def _pairs(axes: Sequence[Axis]) -> arguments.Pairs:
    return tuple((axis.before, axis.after) for axis in axes)


def _pool_layer(row: dict[str, Any]) -> PoolLayer:
    shape = _input_shape(row, 5, "five sizes N, C, D, H and W")
    options = {name: row[name] for name in _FIELDS[row["op"]] if name not in ("input", "kernel")}
    geometry = pool_geometry(shape, arguments.per_axis("kernel", row["kernel"], 3), **options)
    _, kernel, stride, dilation, _, _ = zip(*geometry.axes, strict=True)
    padding = _pairs(geometry.axes)
    return PoolLayer(row["op"] == "max_pool3d", shape, kernel, stride, padding, dilation, *geometry[3:])


def _norm_layer(row: dict[str, Any]) -> NormLayer:
    _check_choice(row, "activation", activation.NAMES)
    fields = {name: row[name] for name in _NORMS[row["op"]]}
    fields["input"] = shape = _input_shape(row, 5, "five sizes N, C, D, H and W")
    for name in "num_groups", "num_slopes":
        fields[name] = arguments.positive_integer(name, row.get(name, 1))
    _check_choice(row, "num_slopes", (1, shape[1]))
    layer = NormLayer(row["op"], **fields)
    limits.check_norm(layer)
    if shape[1] % layer.num_groups:
        raise ArgumentError(f"num_groups={layer.num_groups} must divide the {shape[1]} input channels")
    if layer.geometry.kind in ("group", "batch") and layer.geometry.set_size == 1:
        raise ArgumentError(f"input must have more than 1 value to take statistics of, but is {list(shape)}")
    return layer


def _interpolation_layer(row: dict[str, Any]) -> InterpolationLayer:
    fields: dict[str, Any] = {name: row[name] for name in _FIELDS["interpolate"]}
    fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    fields["input"] = _input_shape(row, 5, "five sizes N, C, D, H and W")
    layer = _INTERPOLATIONS[row["op"]](**fields)
    limits.check_shapes(layer.shapes)
    return layer


def _patch_layer(row: dict[str, Any]) -> PatchLayer:
    fields = {name: row[name] for name in _FIELDS[row["op"]]}
    rank = 3 if isinstance(row["input"], list) and len(row["input"]) == 5 else 2
    fields["input"] = shape = _input_shape(row, 2 + rank, "four sizes N, C, H and W, or a volume's five")
    fields["num_instances"] = arguments.positive_integer("num_instances", row["num_instances"])
    for name, value in fields.items():
        if value in ("inf", "-inf", "nan"):  # JSON has no numbers for these
            fields[name] = float(value)
        elif name.endswith("_region"):
            fields[name] = simnets.region_sizes(name, value, rank)
    if row["op"] == "mex":
        fields |= {name: simnets.expand(name, row[name], shape[1:]) for name in ("blocks", "strides")}
        fields["padding"] = simnets.mex_padding(row["padding"], rank)
    else:
        fields |= {name: simnets.spatial(name, row[name], rank, 1) for name in ("blocks", "strides")}
        fields["padding"] = simnets.spatial("padding", row["padding"], rank, 0)
    layer = _PATCH_LAYERS[row["op"]](**fields)
    if isinstance(layer, MixtureLayer):
        _ = arguments.positive_integer("outputs", layer.outputs), layer.mex.formula
    _ = layer.shapes, layer.formula  # Each raises for bad arguments.
    return layer
