"""`add_coords` and the coordinate convolutions against other programs' results and the float64 reference."""

import itertools
import json
from dataclasses import replace

import hypothesis
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import strategies as st
from torch.testing import assert_close

import voxkern
from tests.harness import (
    DEVICE,
    DTYPES,
    FORMATS,
    ROOT,
    SLOWEST,
    Case,
    assert_accurate,
    check,
    kernels,
    poisoned,
    run_launcher,
    short_id,
    torch_path,
)
from tests.simnets.harness import both_back_ends
from voxkern._errors import ArgumentError
from voxkern.geometry.arguments import PADDING_MODES
from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.coords import Coords, zone_of, zones
from voxkern.geometry.window import Axis
from voxkern.kernels import indexing
from voxkern.kernels.conv.config import BiasGradientConfig, ConvConfig
from voxkern.kernels.coords import gradient
from voxkern.kernels.coords.zones import decode_layer, encode_layer, zone_box, zoning_of
from voxkern.passes.conv import ConvOperands
from voxkern.portable.formats import format_of
from voxkern.reference import coords as reference
from voxkern.runtime import dispatch
from voxkern.workloads.coords import CoordLayer

VECTORS = {
    case["id"]: case
    for case in json.loads((ROOT / "tests/vectors/conv.json").read_text())
    if case["op"] in ("coordinate_channel", "uber_add_coords")
}
ARRAYS = np.load(ROOT / "tests/vectors/conv.npz")


def operands_of(layer, dtype=torch.float32, memory_format=FORMATS[0]):
    return Case.operands(layer, dtype, memory_format)


def layer_of(size, kernel, padding=1, stride=1, dilation=1, **options):
    rank = len(size)
    pairs = ((padding, padding),) * rank if isinstance(padding, int) else padding
    return CoordLayer((2, 3, *size), 5, kernel, (stride,) * rank, pairs, (dilation,) * rank, **options)


def per_sample(rank):
    return tuple(
        tuple((0.3 * axis - sample, 0.5 + sample * axis) for axis in range(rank)) for sample in range(2)
    )


@both_back_ends
@pytest.mark.parametrize("name", VECTORS)
def test_the_results_of_keras_coordconv_and_of_uber(name, back_end):
    assert len(VECTORS) == 8
    options, is_uber = VECTORS[name]["kwargs"], "uber" in name
    input, expected = (torch.from_numpy(ARRAYS[f"{name}/{part}"]).to(DEVICE) for part in ("input", "output"))
    if options.get("data_format") != "channels_first":
        input, expected = input.movedim(-1, 1), expected.movedim(-1, 1)
    if is_uber:  # whose channels are (W, H)
        input, expected = input.mT, expected.mT
    coords = {
        "radius": options["with_r" if is_uber else "use_radius"],
        "radius_center": 0.0 if is_uber else 0.5,
    }
    identity = torch.eye(expected.shape[1], device=DEVICE).view(
        -1, expected.shape[1], *[1] * (input.dim() - 2)
    )
    with back_end(), poisoned():
        assert_close(voxkern.add_coords(input, **coords), expected, rtol=0, atol=1e-6)
        convolved = getattr(voxkern, f"coord_conv{input.dim() - 2}d")(input, identity, **coords)
    assert_close(convolved, expected, rtol=0, atol=1e-6)


@both_back_ends
@pytest.mark.parametrize("dtype", DTYPES, ids=short_id)
@pytest.mark.parametrize(
    ("shape", "channels_last", "extent"),
    [
        ((2, 3, 1500), False, None),
        ((2, 70, 3, 5), True, per_sample(2)),
        ((1, 0, 7, 1), False, ((2, -6), (1, 2))),
        ((2, 8, 2, 4, 8), False, per_sample(3)),
        ((2, 1, 3, 1, 4), True, None),
    ],
)
def test_add_coords_is_rounded_once(shape, channels_last, extent, dtype, back_end):
    memory_format = format_of(len(shape), channels_last)
    input = (
        torch.empty(shape, dtype=dtype, device=DEVICE, memory_format=memory_format).normal_().requires_grad_()
    )
    with back_end(), poisoned():
        output = voxkern.add_coords(input, radius=True, radius_center=0.25, extent=extent)
    expected = reference.add_coords(input, True, 0.25, extent and torch.tensor(extent, dtype=torch.float64))
    noise = 1e-14 if dtype == torch.float64 else 1e-6
    assert_close(output.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=noise)
    assert output.is_contiguous(memory_format=memory_format)
    grad_output = torch.randn_like(output)
    assert torch.equal(torch.autograd.grad(output, input, grad_output)[0], grad_output[:, : shape[1]])


@both_back_ends
def test_each_axis_runs_from_minus_one_to_one_and_a_single_entry_is_at_the_middle(back_end):
    with back_end():
        _, down, single, across, radius = voxkern.add_coords(
            torch.ones(1, 1, 3, 1, 50, device=DEVICE), radius=True
        )[0]
    assert down[:, 0, 0].tolist() == [-1, 0, 1]
    assert not single.any()
    assert across[0, 0, [0, -1]].tolist() == [-1, 1]
    assert torch.equal(across, -across.flip(-1))
    assert torch.equal(radius, radius.flip(0, 2))


LAYERS = {
    "volume": layer_of((3, 4, 5), (3, 2, 3)),
    "per sample": layer_of((4, 7), (3, 3), ((2, 0), (1, 2)), stride=2, extent=per_sample(2), radius=True),
    "dilated": layer_of((9,), (4,), 5, dilation=2, radius=True, radius_center=0.5),
    "smaller than its kernel": layer_of((1, 2), (3, 5), 3, extent=((2, 4), (0, -1))),
    **{
        mode: layer_of((4, 5), (2, 3), ((3, 1), (2, 3)), padding_mode=mode, radius=mode == "reflect")
        for mode in PADDING_MODES[1:]
    },
}


def value_runs():
    for index, name in enumerate(LAYERS):
        for dtype, memory_format in itertools.product(DTYPES, FORMATS):
            is_quick = (dtype, memory_format) == (DTYPES[index % 4], FORMATS[index % 2])
            marks = SLOWEST if not is_quick else pytest.mark.versions if index < 2 else ()
            yield name, dtype, memory_format, torch_path
            yield pytest.param(name, dtype, memory_format, kernels, marks=marks)


@pytest.mark.parametrize(("name", "dtype", "memory_format", "back_end"), list(value_runs()), ids=short_id)
def test_coord_conv(name, dtype, memory_format, back_end):
    output, *_ = check(LAYERS[name], operands_of(LAYERS[name], dtype, memory_format), back_end)
    assert output.is_contiguous(memory_format=format_of(output.dim(), memory_format == FORMATS[1]))


@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
def test_a_large_batch_on_the_torch_path(memory_format):
    layer = replace(LAYERS["volume"], input=(9, 3, 3, 4, 5), radius=True, extent=per_sample(3)[1])
    check(layer, operands_of(layer, memory_format=memory_format), torch_path)


@both_back_ends
def test_bfloat16_tells_neighbouring_positions_apart(back_end):
    """Concatenated in bfloat16, the last few hundred coordinates would take only a few dozen values."""
    input = torch.zeros(1, 1, 4097, dtype=torch.bfloat16, device=DEVICE)
    weight = torch.tensor([[[0.0], [2048.0]]]).to(input)
    with back_end():
        output = voxkern.coord_conv1d(input, weight, torch.tensor([-2048.0]).to(input))
    assert output.flatten()[-256:].tolist() == list(range(-255, 1))


@pytest.mark.parametrize("mode", ["zeros", pytest.param("replicate", marks=pytest.mark.sweep)])
def test_a_depth_loop_and_split_sums(mode, monkeypatch):
    layer = layer_of((5, 6, 7), (3, 3, 2), padding_mode=mode, extent=per_sample(3), radius=mode == "zeros")
    layer = replace(layer, filters=18)
    input, weight, bias, grad_output = operands = operands_of(layer, torch.float16, FORMATS[1])
    extent, output = torch.tensor(layer.extent, device=DEVICE), torch.full_like(grad_output, torch.nan)
    found = weight.new_full((18, layer.coords.channels * 18 + 1), torch.nan)
    monkeypatch.setattr(gradient, "_BLOCK_ROWS", 16)
    monkeypatch.setattr(gradient, "_MIN_SPLIT_ROWS", 16)
    with kernels():
        config = ConvConfig(64, 16, 16, 4, 2, True, 3)
        forward = layer.passes(torch.float16, "channels_last", dispatch.current_target().gpu)[0]
        forward.run_into(config, ConvOperands([input], weight, bias, extent=extent).flatten(), [output])
        run_launcher(
            gradient.coordinate_gradient,
            grad_output,
            extent,
            found,
            layer.geometry,
            layer.coords,
            BiasGradientConfig(10),
        )
    with torch_path():
        weight.requires_grad_()
        (grad_weight,) = torch.autograd.grad(layer.in_voxkern(input, weight), weight, grad_output)
    grad_weight[:, 3:] = found[:, :-1].view_as(grad_weight[:, 3:])
    assert_accurate(layer, operands, [output, None, grad_weight, found[:, -1]])


def test_more_taps_than_a_tile_and_64_bit_offsets(monkeypatch):
    monkeypatch.setattr(indexing, "_INT32_LIMIT", 0)
    layer = CoordLayer((1, 1, 140), 2, (130,), (1,), ((1, 2),), (1,), radius=True)
    check(layer, operands_of(layer))


@pytest.mark.xdist_group("much memory")
def test_offsets_past_2_31():
    layer = layer_of((2, 2, 3), (1, 1, 2))
    operands = operands_of(layer, torch.float16)
    far = [
        torch.empty_strided(x.shape, (2**31 + 8, *x.stride()[1:]), dtype=x.dtype, device=DEVICE).copy_(x)
        for x in (operands[0], operands[3])
    ]
    check(layer, [far[0], *operands[1:3], far[1]])
    with kernels():
        assert torch.equal(voxkern.add_coords(far[0]), voxkern.add_coords(operands[0]))


@triton.jit
def boxes(found, layer, count, ZONING: tl.constexpr):
    layer = decode_layer(layer, tl.int32)
    for zone in range(count):
        corner, size = zone_box(tl.cast(zone, tl.int32), layer, ZONING)
        tl.store(found + 2 * zone, corner[2])
        tl.store(found + 2 * zone + 1, size[2])


@pytest.mark.sweep
def test_a_kernel_finds_each_zones_outputs():
    for size, taps, stride, dilation in itertools.product([1, 2, 3, 4, 9], [1, 2, 4], [1, 3], [1, 2, 3]):
        axis = Axis(size, taps, stride, dilation, 11, 10)
        geometry = ConvGeometry(1, 1, 1, 1, (axis,), "zeros").as_volume()
        found = torch.empty(len(zones(axis)), 2, dtype=torch.int32, device=DEVICE)
        with kernels():
            boxes[(1,)](found, encode_layer(geometry), len(found), zoning_of(geometry, Coords(1, False, 0)))
        assert [list(range(first, first + count)) for first, count in found.tolist()] == [
            [output for output in range(axis.output_size) if zone_of(axis, output) == zone]
            for zone in zones(axis)
        ]


@st.composite
def layers(draw):
    rank = draw(st.integers(1, 3))

    def each(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(rank))

    layer = CoordLayer(
        (2, draw(st.integers(1, 3)), *each(1, 2, 5, 8)),
        draw(st.sampled_from([1, 3, 17])),
        each(1, 2, 3),
        each(1, 1, 2, 3),
        tuple(zip(each(0, 1, 3), each(0, 1, 2), strict=True)),
        each(1, 1, 2),
        padding_mode=draw(st.tuples(*[st.sampled_from(PADDING_MODES)] * rank)),
        radius=draw(st.booleans()),
        extent=draw(st.sampled_from([None, per_sample(rank), per_sample(rank)[1]])),
    )
    try:
        _ = layer.geometry
    except ArgumentError:
        hypothesis.reject()
    return layer


@pytest.mark.parametrize(
    ("back_end", "examples"),
    [
        (torch_path, 150),
        pytest.param(kernels, 15, marks=SLOWEST[0]),
        pytest.param(kernels, 60, marks=SLOWEST),
    ],
)
def test_random_layers(back_end, examples):
    @hypothesis.settings(max_examples=examples)
    @hypothesis.given(layers(), st.sampled_from(FORMATS))
    def run(layer, memory_format):
        check(layer, operands_of(layer, torch.float64, memory_format), back_end)

    run()


@pytest.mark.parametrize("back_end", [pytest.param(kernels, marks=pytest.mark.sweep), torch_path])
def test_tiled_inference_equals_whole_volume_inference_away_from_the_tile_borders(back_end):
    first, second = (voxkern.nn.CoordConv3d(2, 2, 3, padding=1, radius=True, device=DEVICE) for _ in range(2))
    volume, tile = torch.randn(1, 2, 9, 8, 11, device=DEVICE), torch.tensor([6, 6, 7])
    corners = torch.tensor([[0, 0, 0], [3, 1, 4], [2, 2, 1]])
    boxes = [tuple(map(slice, corner, corner + tile)) for corner in corners]
    ends = (
        torch.stack([corners, corners + tile - 1], -1) / (torch.tensor(volume.shape[2:])[:, None] - 1) * 2 - 1
    )
    with back_end(), torch.no_grad():
        whole = second(first(volume).tanh())
        tiles = torch.cat([volume[..., *box] for box in boxes])
        tiled, without_extent = (second(first(tiles, extent).tanh(), extent) for extent in (ends, None))
    inner = (..., *[slice(2, -2)] * 3)
    expected = torch.cat([whole[..., *box] for box in boxes])[inner]
    assert_close(tiled[inner], expected)
    assert (without_extent[inner] - expected).abs().max() > 0.01
