"""What a measurement gives to calls of other sizes, and to fused passes."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
from torch import nn

import voxkern
from bench.uncompiled import run_rewritten
from voxkern.kernels.conv.igemm import division
from voxkern.runtime import dispatch, launch
from voxkern.runtime.device import Gpu, Target
from voxkern.runtime.failures import BuildError
from voxkern.tuning import lookup, store, tables
from voxkern.tuning.records import Record, triton_version
from voxkern.workloads import catalogue
from voxkern.workloads.checks import Check
from voxkern.workloads.conv import ConvLayer
from voxkern.workloads.listing import listing_passes

H100 = Gpu("NVIDIA H100 80GB HBM3", "sm_90", 132, 232448)
SHIPPED_FOLDER = store.SHIPPED_FOLDER  # a fixture hides it from tests
WORKLOADS = {workload.name: workload for workload in catalogue.built_in()}


@pytest.fixture
def shipped(monkeypatch, tf32):
    monkeypatch.setattr(store, "SHIPPED_FOLDER", SHIPPED_FOLDER)
    records, reasons = store.read(SHIPPED_FOLDER / store.file_name(H100)).records()
    assert not reasons
    return {record.key: record for record in records}


def passes(batch, channels, *volume, groups=1):
    layer = ConvLayer((batch, channels, *volume), channels, groups=groups)
    return layer.passes(torch.float16, "channels_last", H100)[:3]


def remember(pass_, config, torch_us=20.0):
    tables.user_table(H100).remember(Record(pass_.key, config, 10.0, torch_us, triton_version(), "2"))


def with_moments(plain):
    return plain.fused(parts=(plain.geometry.in_channels,), gives_moments=True)


@pytest.fixture
def programs(monkeypatch):
    """Counts the programs of a pass's main launch."""
    launches = []
    monkeypatch.setattr(launch, "start", lambda kernel, count, *_: launches.append((kernel.__name__, count)))

    def programs(pass_, config):
        launches.clear()
        pass_.run(config, pass_.new_operands("meta"))
        helpers = "pack_kernel", "split_sum_kernel", "finish_kernel"
        return next(count for name, count in launches if name not in helpers)

    return programs


def measured_passes(shipped):
    listed = (one for row in WORKLOADS.values() for one in row.passes("channels_last", H100))
    return {
        one.key: one for one in listed if one.key in shipped and one.key.size == shipped[one.key].key.size
    }


def test_each_shipped_entry_is_a_workloads_pass_and_runs_as_it_was_measured(shipped):
    measured = measured_passes(shipped)
    assert measured.keys() == shipped.keys()
    assert all(lookup.config_for(one, H100) == shipped[key].config for key, one in measured.items())


def test_the_heuristic_gives_the_measured_winner_of_most_dense_passes(shipped):
    dense = {
        key: one
        for key, one in measured_passes(shipped).items()
        if key.pass_name.startswith("conv3d") and one.name != "bias_gradient"
    }
    assert len(dense) >= 40
    assert sum(one.default_config(H100) == shipped[key].config for key, one in dense.items()) >= 0.7 * len(
        dense
    )


@pytest.mark.parametrize("batch", [1, 2, 8])
@pytest.mark.parametrize(("channels", "groups"), [(32, 1), (48, 1), (64, 1), (128, 1), (320, 1), (32, 32)])
def test_a_shipped_config_leaves_no_more_sms_idle_than_the_heuristic(
    batch, channels, groups, shipped, programs
):
    for size in 4, 6, 8, 12, 16, 23, 24, 32, 46, 48, 64, 91, 128, 180:
        for one in passes(batch, channels, size, size, size, groups=groups):
            stored, own = (programs(one, c) for c in (lookup.config_for(one, H100), one.default_config(H100)))
            assert stored >= min(own / 2, 0.8 * H100.sm_count), (one.name, size)


@pytest.mark.parametrize("groups", [1, 32])
def test_tiles_carry_over_to_a_near_size_and_the_division_is_that_sizes_own(groups):
    measured, near = (passes(2, 32, frames, 128, 128, groups=groups) for frames in (128, 40))
    for large, small in zip(measured, near, strict=True):
        stored = replace(large.default_config(H100), frames=999)
        stored = replace(stored, num_stages=5) if groups == 1 else replace(stored, num_warps=2)
        remember(large, stored)
        assert lookup.config_for(large, H100) == stored
        assert lookup.config_for(small, H100) == replace(stored, frames=small.default_config(H100).frames)


def test_a_split_that_a_small_call_needed_is_dropped_for_a_larger_one():
    small, large = (passes(batch, 320, 8, 8, 8)[0] for batch in (2, 16))
    remember(small, stored := replace(small.default_config(H100), num_stages=5))
    assert stored.splits > 1
    assert lookup.config_for(large, H100) == replace(stored, splits=1)


@pytest.mark.parametrize("size", [(2, 32, 32, 32), (1, 64, 64, 64), (32, 128, 128, 128), (2, 8, 512, 512)])
def test_far_from_a_measurement_the_heuristic_runs_and_torchs_win_does_not_count(size):
    measured, far = passes(2, 32, 128, 128, 128)[0], passes(size[0], 32, *size[1:])[0]
    remember(measured, replace(measured.default_config(H100), num_stages=5), torch_us=1.0)
    assert lookup.choose(measured, H100, allows_torch=True).config is None
    assert lookup.choose(far, H100, allows_torch=True).config == far.default_config(H100)


def test_a_depth_loop_does_not_carry_over_to_a_single_frame():
    clip, frame = (passes(2, 32, frames, 256, 256)[0] for frames in (4, 1))
    remember(clip, stored := clip.default_config(H100))
    assert stored.diagonal
    assert not lookup.config_for(frame, H100).diagonal


@pytest.mark.parametrize("size", [(2, 32, 128, 128, 128), (2, 64, 48, 40, 56), (2, 320, 8, 8, 8)])
def test_the_count_of_programs_is_the_launchers(size, programs):
    forward = passes(*size)[0]
    config = forward.default_config(H100)
    assert division.count_programs(config, forward.geometry) == programs(forward, config)


def test_a_fused_pass_takes_its_own_entry_or_else_the_plain_ones_config_but_not_its_verdict():
    fused = with_moments(plain := passes(2, 128, 32, 32, 32)[0])
    remember(plain, of_plain := replace(plain.default_config(H100), num_stages=5), torch_us=1.0)
    assert lookup.choose(fused, H100, allows_torch=True).config == of_plain
    remember(with_moments(passes(2, 128, 64, 32, 32)[0]), own := replace(of_plain, num_stages=4))
    assert lookup.choose(fused, H100, allows_torch=True).config == own


def test_a_plain_config_gives_up_the_registers_that_a_fusion_needs():
    fused = with_moments(plain := passes(2, 32, 128, 128, 128)[0])
    remember(plain, walk := replace(plain.default_config(H100), num_stages=5))
    found = lookup.config_for(fused, H100)
    assert (walk.lines, found.lines, found.num_stages) == (3, 2, 5)
    remember(plain, replace(walk, lines=1, block_m=256))  # 192 accumulators a thread
    assert lookup.config_for(fused, H100) == fused.default_config(H100)


def test_a_compiled_model_finds_what_was_tuned_for_its_layers():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.same, self.joined = block(1, 32), block(32, 32), block(64, 32)
            self.head = nn.Conv3d(32, 3, 1)

        def forward(self, volume):
            skip = self.same(self.stem(volume))
            return self.head(self.joined(torch.cat([skip, skip], 1)))

    def block(channels, filters):
        conv = nn.Conv3d(channels, filters, 3, padding=1)
        return nn.Sequential(conv, nn.InstanceNorm3d(filters, affine=True), nn.LeakyReLU())

    volume = 8, 16, 16
    for name in "nnunet-stem", "nnunet-32", "nnunet-64-32", "nnunet-head", "instance-norm":
        layer = WORKLOADS[name].layer
        layer = replace(layer, input=(*layer.input[:2], *volume))
        for one in layer.passes(torch.float16, "channels_last", H100):
            remember(one, one.default_config(H100))
    model = torch.compile(Model().half(), backend=run_rewritten)
    with listing_passes(H100) as listed:
        output = model(torch.empty(2, 1, *volume, dtype=torch.float16))
        output.backward(torch.empty_like(output))
    fields = {name for one, _ in listed for name, _ in one.key.layer}
    assert fields >= {"gives_moments", "parts"}
    assert [one.key for one, _ in listed if lookup._best_stored(one, H100) is None] == []


def test_a_workloads_passes_are_those_of_its_call():
    row = {"input": [1, 24, 4, 8, 8], "out_channels": 8, "kernel": 3, "parts": [16, 8], "activation": "silu"}
    named = catalogue.from_row(row).named_passes("channels_last", H100)
    assert dict(named.pop("forward").key.layer)["keeps_sums"]
    assert {name: one.geometry.in_channels for name, one in named.items()} == {
        "input_gradient": 16,
        "weight_gradient": 16,
        "bias_gradient": 16,
        "input_gradient 2": 8,
        "weight_gradient 2": 8,
    }


def test_another_card_of_the_architecture_gets_its_own_division_of_work(shipped, programs):
    pcie = replace(H100, name="NVIDIA H100 PCIe", sm_count=114)
    gradient, deep = passes(2, 32, 128, 128, 128)[2], passes(2, 320, 8, 8, 8)[0]
    for one in gradient, deep:
        config = lookup.config_for(one, pcie)
        assert config.tiles() == shipped[one.key].config.tiles()
        assert 0.8 < programs(one, config) / division.resident_programs(config.num_warps, pcie) <= 1


def test_a_borrowed_config_that_cannot_be_built_stays_with_its_own_pass():
    fused = with_moments(plain := passes(2, 128, 32, 32, 32)[0])
    remember(plain, stored := replace(plain.default_config(H100), num_stages=5))
    failure = BuildError(triton.OutOfResources(2, 1, "shared memory"))
    lookup.note_failure(
        fused, failure, Target(H100, torch.device("cpu"), None, None, None), allows_torch=True
    )
    assert lookup.choose(fused, H100, allows_torch=True).config == fused.default_config(H100)
    assert lookup.config_for(plain, H100) == stored


@pytest.mark.parametrize(
    "row",
    [
        {"op": "mex", "input": [64, 4, 64, 64], "num_instances": 3, "blocks": [4, 1, 1], "dtype": "float32"}
        | {"use_unshared_regions": False},
        {
            "op": "causal_conv3d",
            "input": [1, 8, 8, 64, 64],
            "out_channels": 8,
            "kernel": [2, 1, 1],
            "cache": True,
        },
    ],
    ids=["mex", "causal"],
)
def test_a_check_runs_the_full_sized_layers_tuned_configs_through_the_op(row):
    workload = catalogue.from_row(row)
    with voxkern.testing.interpret(), mock.patch.object(launch, "start", wraps=launch.start) as start:
        target = dispatch.current_target()
        gradient = workload.passes("contiguous", target.gpu)[1]
        stored = replace(gradient.default_config(target.gpu), num_stages=7)
        tables.user_table(target.gpu).remember(Record(gradient.key, stored, 1.0, None, triton_version(), "2"))
        assert max(Check(workload, "contiguous").run(target).values()) <= 1
    assert 7 in {call.args[3].get("num_stages") for call in start.call_args_list}


def test_listing_a_layer_with_a_residual_takes_no_memory():
    row = {
        "input": [2, 32, 2048, 2048, 2048],
        "out_channels": 32,
        "kernel": 3,
        "padding": 1,
        "residual": True,
    }
    assert len(catalogue.from_row(row).passes("channels_last", H100)) == 4
