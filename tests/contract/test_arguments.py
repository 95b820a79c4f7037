"""Every argument of every public function and module refuses a bad value at once, by name."""

import inspect
import itertools
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import voxkern
from voxkern import nn
from voxkern.compat import theano

IMAGE, VOLUME = torch.ones(1, 2, 7, 7), torch.ones(1, 2, 2, 7, 7)
FILTERS, CHANNELS = torch.ones(2, 2, 3, 3), {"in_channels": 2, "out_channels": 2, "kernel_size": 3}
# The ranks of one op share their checks, so one stands for all.
GOOD = {
    voxkern.conv2d: {"input": IMAGE, "weight": FILTERS},
    voxkern.conv_transpose2d: {"input": IMAGE, "weight": FILTERS},
    voxkern.causal_conv3d: {"input": VOLUME, "weight": torch.ones(2, 2, 2, 3, 3)},
    voxkern.conv_output_shape: {"input_shape": IMAGE.shape, "weight_shape": FILTERS.shape},
    voxkern.add_coords: {"input": IMAGE},
    voxkern.coord_conv2d: {"input": IMAGE, "weight": torch.ones(2, 4, 3, 3)},
    voxkern.max_pool2d: {"input": IMAGE, "kernel_size": 2},
    voxkern.avg_pool2d: {"input": IMAGE, "kernel_size": 2},
    voxkern.interpolate: {"input": IMAGE, "scale_factor": 2},
    voxkern.interpolate_argmax: {"input": IMAGE, "scale_factor": 2},
    voxkern.instance_norm: {"input": IMAGE, "running_mean": torch.ones(2), "running_var": torch.ones(2)},
    voxkern.group_norm: {"input": IMAGE, "num_groups": 2},
    voxkern.batch_norm: {"input": IMAGE, "running_mean": torch.ones(2), "running_var": torch.ones(2)},
    voxkern.channel_rms_norm: {"input": IMAGE},
    voxkern.mex: {"input": IMAGE, "offsets": torch.ones(1, 2, 1, 2, 2), "use_unshared_regions": False},
    voxkern.mex_offsets_shape: {"input_shape": IMAGE.shape, "num_instances": 2, "blocks": (1, 2, 2)},
    voxkern.similarity: {"input": IMAGE, "templates": FILTERS, "weights": FILTERS},
    voxkern.similarity_mex: {
        "input": IMAGE,
        "templates": FILTERS,
        "weights": FILTERS,
        "offsets": torch.ones(9, 2, 2, 1, 1),
    },
    theano.conv2d: {"input": IMAGE, "filters": FILTERS},
    theano.conv3d: {"signals": VOLUME, "filters": torch.ones(2, 2, 2, 3, 3)},
    theano.get_conv_output_shape: {
        "image_shape": IMAGE.shape,
        "kernel_shape": FILTERS.shape,
        "border_mode": "valid",
        "subsample": (1, 1),
    },
    theano.diagonal_subtensor: {"x": IMAGE, "i0": 2, "i1": 1},
    theano.inc_diagonal_subtensor: {"x": IMAGE, "i0": 2, "i1": 1, "amt": 1},
    nn.Conv2d: CHANNELS,
    nn.ConvTranspose2d: CHANNELS,
    nn.CausalConv3d: CHANNELS,
    nn.CoordConv2d: CHANNELS,
    nn.AddCoords: {},
    nn.MaxPool2d: {"kernel_size": 2},
    nn.AvgPool2d: {"kernel_size": 2},
    nn.Mex: {"num_instances": 2},
    nn.Similarity: {"num_instances": 2},
}
WINDOWS = ["kernel_size", "stride", "padding", "dilation", "output_padding", "blocks", "strides"]
WINDOWS += ["border_mode", "subsample", "filter_dilation"]
FINITE = ["radius_center", "normalization_term_fudge", "dirichlet_alpha"]
every_callable = pytest.mark.parametrize("function", GOOD, ids=lambda one: f"{one.__module__}.{one.__name__}")


def assert_refused(function, name, value, **others):
    with pytest.raises((TypeError, ValueError), match=name):
        function(**GOOD[function] | others | {name: value})


def test_the_table_covers_the_public_surface():
    blocks_and_tools = {"autotune", "backend", "crop_extent", "patch", "rewrite", "unpatch"}
    for module in voxkern, nn, theano:
        for name in set(module.__all__) - blocks_and_tools:
            of_rank_2 = getattr(module, name.replace("1d", "2d").replace("3d", "2d"), None)
            assert inspect.ismodule(of_rank_2) or {getattr(module, name), of_rank_2} & set(GOOD), name


@every_callable
def test_a_bad_value_is_refused_by_name(function):
    function(**GOOD[function])
    for name, parameter in inspect.signature(function).parameters.items():
        values = [object(), "no such", 10**400, [object()] * 2]
        if name in WINDOWS:
            values += [2**31, [2**31] * 2, 2.0, math.nan, torch.tensor([2.0, 2.0]), itertools.count(1)]
        if name in FINITE:
            values += [math.nan, math.inf]
        if isinstance(parameter.default, bool):
            values += [2, 0.5, "False", [True]]
        if parameter.default is parameter.empty and name not in ("blocks", "subsample"):
            values += [None]
        for value in values:
            assert_refused(function, name, value)


@every_callable
def test_a_flag_may_be_an_int_or_numpys(function):
    for name, parameter in inspect.signature(function).parameters.items():
        if isinstance(parameter.default, bool):
            flag, results = GOOD[function].get(name, parameter.default), []
            for value in flag, int(flag), np.bool_(flag):
                found = function(**GOOD[function] | {name: value})
                results.append(found.tolist() if isinstance(found, torch.Tensor) else repr(found))
            assert results[1:] == results[:1] * 2


@pytest.mark.parametrize(
    ("function", "name", "value", "others"),
    [
        (voxkern.conv2d, "padding", 2**18, {}),
        (voxkern.coord_conv2d, "padding", 2**18, {}),
        (voxkern.causal_conv3d, "padding", 2**18, {}),
        (voxkern.conv_transpose2d, "stride", 2**18, {}),
        (voxkern.conv_transpose2d, "dilation", 2**18, {}),
        (voxkern.avg_pool2d, "kernel_size", 2**18, {"padding": "full"}),
        (voxkern.mex, "padding", (2**18, 2**18), {}),
        (voxkern.similarity, "padding", 2**18, {}),
        (theano.conv2d, "border_mode", 2**18, {}),
        (nn.Conv2d, "kernel_size", 2**18, {}),
        (nn.Similarity, "blocks", 2**18, {}),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_sizes_that_no_memory_holds_are_refused(function, name, value, others):
    assert_refused(function, name, value, **others)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("blocks_out_of_bounds_value", lambda value: nn.Mex(2, "same", blocks_out_of_bounds_value=value)),
        ("out_of_bounds_value", lambda value: nn.Similarity(2, out_of_bounds_value=value)),
        ("initializer", lambda value: nn.Similarity(2, templates_initializer=value)),
        ("dirichlet_alpha", lambda value: nn.Mex(2, dirichlet_alpha=value)),
        ("dirichlet_alpha", lambda value: nn.Mex(2, dirichlet_alpha=1 / value)),
    ],
)
def test_a_number_must_fit_the_dtype_that_it_is_used_in(name, make):
    assert make(1e39).double()(IMAGE.double()).isfinite().all()
    with pytest.raises(ValueError, match=f"{name} .*too large for torch.float32"):
        make(1e39)(IMAGE)


def test_an_input_past_the_limit_is_its_callers_own_affair():
    input, weight = torch.empty(1, 1, 2**19, 2**19, device="meta"), torch.empty(1, 1, 3, 3, device="meta")
    assert voxkern.conv2d(input, weight, padding=1).shape == input.shape


@pytest.mark.versions
@pytest.mark.parametrize("strict", [False, True])
def test_the_limits_put_no_bound_on_a_symbolic_size(strict):
    model = torch.nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.ConvTranspose2d(2, 2, 2, 2))
    sizes = {2: torch.export.Dim("height", min=4), 3: torch.export.Dim("width", min=4)}
    program = torch.export.export(model, (torch.ones(1, 2, 6, 7),), dynamic_shapes=[sizes], strict=strict)
    assert_close(program.module()(input := torch.randn(1, 2, 9, 5)), model(input))
