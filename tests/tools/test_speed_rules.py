"""What the compiler makes of every workload's default configs on sm_90.

These are proxies for speed. A config that is measured faster on a GPU overrules them, so none is read.
The rule against races with a wgmma is about correctness, so it binds the shipped configs too.
"""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import triton

import voxkern
from voxkern.geometry.activation import NO_ACTIVATION, Activation
from voxkern.passes.fused_conv import FusedPass
from voxkern.passes.normed_conv import NormedPass
from voxkern.runtime import dispatch
from voxkern.runtime.launch import compile_only
from voxkern.runtime.resources import resources
from voxkern.runtime.settings import tf32_allowed
from voxkern.testing._bound import DRAM_BYTES_PER_US, H100, estimate_pass
from voxkern.testing._machine_code import global_loads, main_loop, ptxas_report
from voxkern.tuning import store
from voxkern.tuning.hazards import wgmma_hazards
from voxkern.tuning.lookup import config_for
from voxkern.workloads import catalogue
from voxkern.workloads.conv import LAYOUTS, ConvLayer

pytestmark = [pytest.mark.sweep, pytest.mark.speed_rules]
WORKLOADS = {workload.name: workload for workload in catalogue.built_in()}
HELPERS = {
    "pack_kernel",
    "unfold_kernel",
    "fold_kernel",
    "split_sum_kernel",
    "finish_kernel",
    "zone_table_kernel",
}
SHIPPED_FOLDER = store.SHIPPED_FOLDER  # a fixture hides it from tests
MATRIX_PASSES = ("forward", "input_gradient", "weight_gradient")
# The most bound / ideal for each of MATRIX_PASSES that the row runs, channels-last, on the pinned Triton.
LIMITS = {
    "nnunet-32": (1.07, 1.07, 1.33),
    "nnunet-64-32": (1.07, 1.20, 1.33),
    "r3d-64": (1.14, 1.14, 1.16),
    "nnunet-down": (1.44, 1.27, 1.25),
    "nnunet-128": (1.11, 1.12, 1.23),
    "nnunet-320": (1.73, 2.48, 1.39),
    "nnunet-up": (1.01, 1.01, 1.00),
    "r2plus1d-45": (1.90, 1.01, 1.92),
    "nnunet-flat": (1.03, 1.03, 1.01),
    "nnunet-flat-down": (1.23, 1.46, 1.32),
    "odd-size": (1.66, 1.67, 1.69),
    "float32-64": (1.51, 1.51, 1.83),
    "nnunet-head": (1.01, 1.25, 1.25),
    "nnunet-stem": (1.25, 1.35, 1.25),
    "r3d-stem": (2.27, 3.43, 2.36),
    "unetr-patch": (2.95, 1.98, 2.95),
    "qwen-vl-patch": (1.83,),
    "mednext-k3": (1.20, 1.15, 1.23),
    "mednext-k5": (1.30, 1.30, 1.56),
    "mednext-k7": (1.24, 1.23, 1.47),
    "mednext-up": (1.85, 1.12, 1.78),
    "x3d-54": (1.50, 1.48, 1.60),
    "wan-96": (1.02,),
    "wan-384": (1.19,),
    "wan-out": (1.24,),
    "hunyuan-128": (1.08,),
    "nnunet-cat": (1.18, 1.07, 1.33),
    "r3d-residual": (1.20,),
    "hunyuan-up": (1.07,),
    "coord-stem": (1.66, 1.35, 1.25),
    "coord-32": (1.52, 1.07, 1.33),
    "nnunet-32-80x192x160": (1.12, 1.12, 1.32),
    "nnunet-32-56x72x72": (1.37, 1.38, 1.36),
    "nnunet-32-90x110x118": (1.29, 1.29, 1.32),
    "nnunet-128-80x192x160": (1.08, 1.08, 1.14),
    "nnunet-128-56x72x72": (1.13, 1.13, 1.17),
    "nnunet-128-90x110x118": (1.09, 1.09, 1.15),
    "nnunet-down-80x192x160": (1.44, 1.27, 1.28),
    "nnunet-down-56x72x72": (1.41, 1.26, 1.31),
    "nnunet-down-90x110x118": (1.44, 1.28, 1.25),
    "mednext-k3-80x192x160": (1.25, 1.20, 1.17),
    "mednext-k3-56x72x72": (1.39, 1.34, 1.38),
    "mednext-k3-90x110x118": (1.34, 1.28, 1.28),
}
# Other Tritons emit other code, and an estimate takes seconds, so they get a row of each kind and some slack.
IS_PINNED = f"triton=={triton.__version__}" in (Path(__file__).parents[2] / "constraints.txt").read_text()
ON_EVERY_TRITON, SLACK = ("nnunet-32", "nnunet-128", "nnunet-down", "mednext-k3"), 1.15
OVER_MEMORY = ("interpolate", "norm") if IS_PINNED else ("trilinear-2x", "instance-norm", "rms-norm")


def group_of(workload):
    """A row at a real size is held to the rules of the row that it is named after."""
    return (
        WORKLOADS[workload.name.rpartition("-")[0]].group if workload.group == "real-size" else workload.group
    )


def broken_rules(workload, pass_, launch):
    # The report assembles the kernel again, and one with no stack and no wgmma has nothing to report.
    if resources(launch.kernel).spilled_bytes or "wgmma" in launch.kernel.asm["ptx"]:
        report = ptxas_report(launch.kernel)
        if report.spilled_bytes:
            yield f"spills {report.spilled_bytes} bytes"
        if report.serialises_wgmma:
            yield "serialises wgmma"
        if hazards := wgmma_hazards(launch.kernel):
            yield f"races with a wgmma in {hazards}"
    if launch.kernel.name in HELPERS or pass_.name not in MATRIX_PASSES:
        return
    group, is_half = group_of(workload), workload.dtype.itemsize == 2
    if not (group == "stem" or (is_half and group in ("narrow", "dense", "causal", "fused"))):
        return  # with no rule for its loads, it is spared a slow disassembly
    loads = global_loads(main_loop(launch.kernel))
    if (
        launch.kernel.metadata.num_warps == 8
    ):  # a narrow tile of filters is less than a vector for each thread
        loads -= {(4, True), (8, True)} if (16, True) in loads else set()
    if group == "stem":
        are_wide = loads and all(size >= 8 and is_asynchronous for size, is_asynchronous in loads)
    else:
        are_wide = loads == {(16, True)}
    if not are_wide:
        yield f"loads {loads}"


@pytest.mark.usefixtures("tf32")  # torch's default
@pytest.mark.parametrize("name", WORKLOADS)
def test_every_pass_in_both_layouts(name):
    workload, broken, seen = WORKLOADS[name], [], set()
    with voxkern.testing.compile_for("sm_90"):
        gpu = dispatch.current_target().gpu
        for layout in LAYOUTS:
            for pass_ in workload.passes(layout, gpu):
                with compile_only() as launches:
                    pass_.run(pass_.default_config(gpu), pass_.new_operands("cpu"))
                programs = max(launch.programs for launch in launches if launch.kernel.name not in HELPERS)
                if programs < 0.8 * gpu.sm_count:  # one full wave can beat a second that is nearly empty
                    broken.append(f"{layout} {pass_.name} has {programs} programs")
                for launch in launches:
                    if launch.kernel.hash not in seen:
                        seen.add(launch.kernel.hash)
                        title = f"{layout} {pass_.name} {launch.kernel.name}"
                        broken += [f"{title} {rule}" for rule in broken_rules(workload, pass_, launch)]
    assert seen
    assert not broken, "\n".join(broken)


def races_of(pass_, config):
    with compile_only() as launches:
        pass_.run(config, pass_.new_operands("meta"))
    return [line for launch in launches for line in wgmma_hazards(launch.kernel)]


@pytest.mark.usefixtures("tf32")
def test_no_shipped_config_races_with_a_wgmma(monkeypatch):
    """The test above covers the entries that equal the default."""
    monkeypatch.setattr(store, "SHIPPED_FOLDER", SHIPPED_FOLDER)
    with voxkern.testing.compile_for("sm_90"):
        gpu = dispatch.current_target().gpu
        passes = [pass_ for workload in WORKLOADS.values() for pass_ in workload.passes("channels_last", gpu)]
        tuned = [pass_ for pass_ in passes if config_for(pass_, gpu) != pass_.default_config(gpu)]
        assert tuned
        for pass_ in tuned:
            assert not races_of(pass_, config_for(pass_, gpu)), pass_.key


@pytest.mark.parametrize(
    "name",
    [name for name, workload in WORKLOADS.items() if workload.group in ("mex", "similarity", "mixture")],
)
def test_no_simnets_pass_races_with_a_wgmma_under_tf32(name):
    """Triton waits for each of three chained products, but may leave a single one in flight."""
    with voxkern.testing.compile_for("sm_90"), tf32_allowed(True, matmul=True):
        gpu = dispatch.current_target().gpu
        for pass_ in WORKLOADS[name].passes("channels_last", gpu):
            assert not races_of(pass_, pass_.default_config(gpu)), pass_.name


def test_every_convolution_has_limits():
    assert set(LIMITS) == {name for name, one in WORKLOADS.items() if isinstance(one.layer, ConvLayer)}


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("name", LIMITS if IS_PINNED else ON_EVERY_TRITON)
def test_each_pass_is_within_its_limit_of_the_ideal_time(name):
    passes = [one for one in WORKLOADS[name].passes("channels_last", H100) if one.name in MATRIX_PASSES]
    broken = []
    for one, limit in zip(passes, LIMITS[name], strict=True):
        found = estimate_pass(one)
        if found.ratio > limit * (1 if IS_PINNED else SLACK) or any(
            launch.is_miscounted for launch in found.launches
        ):
            broken.append(f"{one.name}, with a limit of {limit}: {found}")
    assert not broken, "\n".join(broken)


def mex_and_conv_us(name):
    """Forward and both gradients, which share what they pack, in one TF32 product."""
    workload = WORKLOADS[name]
    (batch, channels, *size), taps = workload.layer.input, workload.layer.blocks[1:]
    if len(size) == 2:
        size, taps = (size[0], 1, size[1]), (taps[0], 1, taps[1])
    padding = tuple((one // 2,) * 2 for one in taps)
    conv = ConvLayer((batch, channels, *size), workload.layer.num_instances, taps, padding=padding)
    with tf32_allowed(True, matmul=True):
        for layer in workload.layer, conv:
            (first, *rest), shared = replace(workload, layer=layer).passes("channels_last", H100), {}
            gradients = [estimate_pass(one, samples=1, shared=shared) for one in rest[:2]]
            yield sum(one.bound_us for one in (estimate_pass(first, samples=1), *gradients))


@pytest.mark.skipif(not IS_PINNED, reason="an estimate takes seconds")
@pytest.mark.parametrize(("name", "limit"), [("mex-1x1", 1.83), ("mex-3x3", 1.43), ("mex-3x3x3", 1.67)])
def test_a_mex_step_is_within_its_limit_of_the_convolution_of_its_shape(name, limit):
    mex, conv = mex_and_conv_us(name)
    assert mex <= limit * conv


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "workload", catalogue.select(catalogue.built_in(), OVER_MEMORY), ids=lambda one: one.name
)
def test_each_pass_over_memory_is_near_its_compulsory_bytes(workload, layout):
    for one in workload.passes(layout, H100):
        found = estimate_pass(one)
        assert found.ratio <= 1.15 * (1 if IS_PINNED else SLACK), f"{one.name}: {found}"


@pytest.mark.skipif(not IS_PINNED, reason="an estimate takes seconds")
@pytest.mark.parametrize(
    ("name", "activation"), [("nnunet-32", "leaky_relu"), ("nnunet-32", "silu"), ("nnunet-128", "relu")]
)
def test_a_prologue_is_chosen_where_it_beats_a_pass_of_its_own(name, activation):
    plain = WORKLOADS[name].passes("channels_last", H100)[0]
    normed = NormedPass.of(plain, Activation(activation, 0.01), False)
    norm_us = 2 * math.prod(plain.geometry.input_shape) * plain.dtype.itemsize / DRAM_BYTES_PER_US
    gain = estimate_pass(plain, samples=1).bound_us + norm_us - estimate_pass(normed, samples=1).bound_us
    assert normed.wins(H100) == (gain > 0), gain


@pytest.mark.skipif(not IS_PINNED, reason="an estimate takes seconds")
@pytest.mark.parametrize("name", ["nnunet-stem", "nnunet-32", "r3d-64"])
def test_moments_from_the_epilogue_beat_a_pass_of_their_own_and_spill_nothing(name):
    plain = WORKLOADS[name].passes("channels_last", H100)[0]
    found = estimate_pass(
        FusedPass.of(plain, (plain.geometry.in_channels,), False, NO_ACTIVATION, False, True), samples=1
    )
    read_us = math.prod(plain.geometry.output_shape) * plain.dtype.itemsize / DRAM_BYTES_PER_US
    assert found.bound_us < estimate_pass(plain, samples=1).bound_us + read_us
    assert not any(resources(launch.kernel).spilled_bytes for launch in found.launches)
