"""A repeated call replays its launches, and skips its checks, without changing any result or error."""

from unittest import mock

import numpy as np
import pytest
import torch
import triton

import voxkern
from tests.harness import (
    FORMATS,
    Case,
    Causal,
    Transposed,
    assert_accurate,
    check,
    kernels,
    short_id,
)
from tests.tuning.harness import LAYER, record
from voxkern.ops import conv
from voxkern.passes.conv import ConvPass
from voxkern.runtime import launch
from voxkern.runtime.failures import BuildError
from voxkern.runtime.settings import tf32_allowed
from voxkern.testing._rehearsal import GPU, rehearse
from voxkern.tuning import tables
from voxkern.workloads.conv import all_passes

NO_PADDING = ((0, 0),) * 3
PLAIN = Case((2, 8, 2, 2, 4), 8, (2, 1, 2), padding=((1, 0), (0, 0), (0, 1)))
CASES = {
    "plain": PLAIN,
    "phases": Transposed((1, 8, 1, 2, 3), 8, (1, 1, 3), (1, 1, 2), NO_PADDING),
    "history": Causal((1, 8, 3, 2, 4), 8, (2, 1, 1), padding=NO_PADDING[1:], cache=True),
    "gaps that are filled": Transposed((1, 8, 1, 2, 3), 8, (1, 1, 1), (1, 1, 2), NO_PADDING),
    "borders that are added": Case(
        (1, 8, 1, 2, 4), 8, (1, 1, 2), padding=((0, 0), (0, 0), (1, 0)), padding_mode="reflect"
    ),
}


@pytest.mark.versions
@pytest.mark.parametrize("memory_format", FORMATS, ids=short_id)
@pytest.mark.parametrize("name", CASES)
def test_a_second_call_is_right_on_new_data(name, memory_format):
    case = CASES[name]
    check(case, case.operands(torch.float16, memory_format))
    with (
        mock.patch.object(ConvPass, "build") as launcher,
        mock.patch.object(conv, "conv_geometry") as geometry,
    ):
        check(case, case.operands(torch.float16, memory_format))
    assert (launcher.call_count, geometry.call_count) == (0, 0)


def test_the_matmul_setting_takes_effect_on_a_repeated_simnets_call():
    input, offsets = torch.ones(1, 16, 2, 2), torch.ones(1, 16, 16, 1, 1)
    with rehearse(lambda run: 1.0), mock.patch.object(launch, "start") as start:
        for allowed in False, True, False:
            with tf32_allowed(matmul=allowed):
                voxkern.mex(input, offsets, use_unshared_regions=False)
            assert start.call_args.args[3]["LAYER"].precision == ("tf32" if allowed else "tf32x3")


def test_operands_that_share_storage_or_change_alignment():
    with kernels():
        for start in 0, 8, 1, 9:
            flat = torch.randn(start + 512, dtype=torch.float16, device=PLAIN.operands(torch.half)[0].device)
            sizes = [torch.Size(shape).numel() for shape in PLAIN.shapes[1:3]]
            weight, bias = flat[start : start + sum(sizes)].split(sizes)
            input, _, _, grad_output = PLAIN.operands(torch.float16)
            operands = [input, weight.view(PLAIN.weight), bias, input if start == 0 else grad_output]
            assert_accurate(PLAIN, operands, all_passes(PLAIN.in_voxkern, operands))


def test_a_new_measurement_and_the_tf32_setting_take_effect(monkeypatch, shipped_folder):
    def constants(dtype):
        with mock.patch.object(launch, "start") as start:
            LAYER.in_voxkern(*LAYER.operands(dtype, device="cpu")[:3])
        return start.call_args.args[3]

    with rehearse(lambda run: 1.0):
        assert constants(torch.float16)["BLOCK"].m != 256
        tables.user_table(GPU).remember(record(block_m=256))
        assert constants(torch.float16)["BLOCK"].m == 256
        for allowed in False, True, False:
            monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
            assert (constants(torch.float32)["BLOCK"].precision == "tf32") == allowed


def test_a_config_that_did_not_fit_is_not_replayed(shipped_folder):
    def start(kernel, programs, arguments, constants, real=launch.start):
        if "PARTS" in constants and constants["BLOCK"].m == 256:
            raise BuildError(triton.OutOfResources(2, 1, "shared memory"))
        real(kernel, programs, arguments, constants)

    operands = LAYER.operands(torch.float16, device="cpu")
    with rehearse(lambda run: 1.0), mock.patch.object(launch, "start", start):
        tables.user_table(GPU).remember(record(block_m=256))
        with pytest.warns(UserWarning, match="needs too much shared memory"):
            outputs = [LAYER.in_voxkern(*operands[:3]) for _ in range(3)]
    assert_accurate(LAYER, operands, [outputs[-1], None, None, None])


def test_arrays_with_the_same_bytes_are_told_apart():
    input, weight = torch.ones(1, 5, 5), torch.ones(1, 1, 3, 3)
    shapes = [voxkern.conv2d(input, weight, padding=one).shape for one in (np.int64(1), np.int32([1, 0]))]
    assert shapes == [(1, 5, 5), (1, 5, 3)]


@pytest.mark.parametrize("bad", [{"stride": 1.0}, {"stride": [1, True, 1]}, {"bias": False}], ids=str)
def test_a_bad_argument_that_equals_a_good_one_is_still_refused(bad):
    input, weight, _, _ = PLAIN.operands(torch.float32)
    for good in {"stride": 1}, {"stride": [1, 1, 1]}, {"bias": None}:
        voxkern.conv3d(input, weight, **good)
    with pytest.raises(TypeError):
        voxkern.conv3d(input, weight, **bad)
