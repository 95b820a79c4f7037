"""The Hopper kernels against the reference, through the public ops, and on random problems."""

import copy
from dataclasses import replace

import hypothesis
import pytest
import torch
import triton
from hypothesis import strategies as st
from torch import bfloat16, float16, nn

from tests.compiled.harness import launched_kernels, only_bound_plans
from tests.harness import DEVICE, assert_accurate, examples, poisoned
from tests.hopper.harness import (
    H100,
    KERNELS,
    NARROW,
    PORTABLE_KERNELS,
    WGRAD,
    WIDE,
    assert_exact,
    hopper,
    preferring,
)
from voxkern.geometry.activation import Activation
from voxkern.geometry.conv import ConvGeometry
from voxkern.geometry.window import UNIT_AXIS, Axis
from voxkern.kernels.conv.fusion import Epilogue
from voxkern.kernels.conv.problem import Fusion
from voxkern.kernels.conv.sm90.config import NarrowConfig, WgradConfig, WideConfig
from voxkern.passes.conv import ConvPass
from voxkern.workloads.causal import CausalLayer
from voxkern.workloads.checks import hopper_checks
from voxkern.workloads.conv import ConvLayer, all_passes
from voxkern.workloads.coords import CoordLayer
from voxkern.workloads.fused import FusedLayer
from voxkern.workloads.transposed import TransposedLayer

CHECKS = {check.workload.name: check for check in hopper_checks(H100)}
KERNEL_OF = {NarrowConfig: KERNELS[NARROW], WideConfig: KERNELS[WIDE], WgradConfig: KERNELS[WGRAD]}
MARKS = {"sm90-narrow": pytest.mark.versions, "sm90-strided": pytest.mark.versions}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, pytest.mark.sweep)) for name in CHECKS]
)
def test_a_case_of_voxkern_check(name):
    with hopper() as target, launched_kernels() as launched:
        shares = CHECKS[name].run(target)
    assert max(shares.values()) <= 1, shares
    assert {KERNEL_OF[type(config)] for config in CHECKS[name].configs} <= set(launched)


PLANE = ((1, 1),) * 2
IMAGE = ConvLayer((3, 32, 11, 19), 64, (3, 3), (1, 1), PLANE, (1, 1))
FLAT = ConvLayer((2, 32, 2, 9, 17), 32, (1, 3, 3), padding=((0, 0), *PLANE))
# name: (layer, dtype, the algorithm of its fprop and dgrad, the portable kernels that it still needs)
LAYERS = {
    "2D": (IMAGE, float16, WIDE, set()),
    "2D upsampled": (FusedLayer(**vars(IMAGE), upsample=(2, 1), activation="gelu"), bfloat16, WIDE, set()),
    "1x3x3": (FLAT, bfloat16, WIDE, set()),
    "16 channels": (ConvLayer((2, 16, 3, 17, 5), 16), float16, NARROW, set()),
    "96 channels": (ConvLayer((1, 96, 2, 5, 18), 96), bfloat16, WIDE, set()),
    "320 channels": (ConvLayer((1, 320, 1, 2, 3), 64), float16, WIDE, set()),
    "one voxel": (ConvLayer((3, 32, 1, 1, 1), 32), float16, NARROW, set()),
    "unpadded": (ConvLayer((1, 32, 5, 11, 19), 32, padding=((0, 0),) * 3), float16, NARROW, set()),
    "cached": (CausalLayer((2, 32, 5, 6, 17), 32, padding=PLANE, cache=True), bfloat16, NARROW, set()),
    "parts": (FusedLayer((1, 96, 2, 7, 17), 32, parts=(64, 32), residual=True), float16, WIDE, set()),
    "coordinates": (CoordLayer((2, 32, 3, 9, 17), 32), float16, WIDE, set()),
    "replicate": (
        CausalLayer(
            (1, 32, 3, 9, 17), 32, padding=PLANE, padding_mode="replicate", time_padding_mode="replicate"
        ),
        float16,
        NARROW,
        {"diagonal_kernel", "implicit_gemm_kernel"},
    ),
    "transposed": (
        TransposedLayer((1, 64, 2, 5, 17), 32, stride=(1, 2, 2), output_padding=(0, 1, 0)),
        float16,
        WIDE,
        PORTABLE_KERNELS,
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", LAYERS)
def test_an_op_and_its_bound_plan(name):
    layer, dtype, algorithm, portable = LAYERS[name]
    generator = torch.Generator(DEVICE).manual_seed(0)
    first, second = (layer.random_operands(dtype, "channels_last", generator) for _ in range(2))
    with hopper(), poisoned(), preferring(algorithm, WGRAD):
        with launched_kernels() as launched:
            first_results = all_passes(layer.in_voxkern, first)
        with only_bound_plans():
            second_results = all_passes(layer.in_voxkern, second)
    assert KERNELS[algorithm] in launched
    assert PORTABLE_KERNELS.intersection(launched) <= portable
    assert_accurate(layer, first, first_results)
    assert_accurate(layer, second, second_results)


@pytest.mark.parametrize(
    "config",
    [NarrowConfig(32, 2, 6), pytest.param(WideConfig(64, 1, 4, False), marks=pytest.mark.sweep)],
    ids=["narrow", "wide"],
)
def test_moments_of_samples_that_share_a_program(config):
    (pass_,) = ConvLayer((5, 16, 3, 9, 7), 64).passes(float16, "channels_last", H100, train=False)
    with launched_kernels() as launched:
        assert_exact(pass_.fused(gives_moments=True), config)
    assert "norm_moments_kernel" not in launched


@st.composite
def problems(draw):
    def axis(taps, stride, size):
        before, after = (draw(st.integers(0, 3)) for _ in range(2))
        return Axis(draw(st.integers(4, size)), taps, stride, 1, before, after)

    name = draw(st.sampled_from(["forward", "input_gradient", "weight_gradient"]))
    is_dgrad, counts = name == "input_gradient", st.sampled_from([16, 32, 48, 64, 96])
    t_stride, *strides = (draw(st.integers(1, 2 if is_dgrad or i == 0 else 1)) for i in range(3))
    axes = [axis(draw(st.sampled_from([3, 3, 2, 1])), t_stride, 6), *map(axis, (3, 3), strides, (26, 40))]
    if draw(st.integers(0, 4)) == 4:
        axes = [axes[1], UNIT_AXIS, axes[2]]
    modes = ["zeros"] if is_dgrad else ["zeros", "zeros", "replicate", "reflect", "circular"]
    modes = ["zeros" if side == UNIT_AXIS else draw(st.sampled_from(modes)) for side in axes]
    factors = tuple(draw(st.integers(1, 2)) if side.size % 2 == 0 and not is_dgrad else 1 for side in axes)
    parts = (draw(counts), *draw(st.lists(counts, max_size=name == "forward")))
    geometry = ConvGeometry(draw(st.integers(1, 3)), 1, sum(parts), draw(counts), (), "zeros")
    geometry = geometry._replace(upsample=factors if max(factors) > 1 else None).with_axes(axes, modes)
    fusion = Fusion()
    if name == "forward":
        flags = {flag: draw(st.booleans()) for flag in ("bias", "affine", "residual", "gives_moments")}
        cache = draw(st.integers(0, 2)) if factors[0] == 1 and axes[1] != UNIT_AXIS else 0
        activation = Activation(draw(st.sampled_from(["none", "relu"])), 0.0)
        fusion = Fusion(parts, cache, activation=activation, **flags)
    dtype = draw(st.sampled_from([float16, bfloat16]))
    pass_ = ConvPass(name, geometry, dtype, False, draw(st.booleans()), True, fusion)
    configs = [config for config in pass_.candidates(H100) if not pass_.is_portable(config)]
    hypothesis.assume(configs)
    return pass_, replace(draw(st.sampled_from(configs)), programs=draw(st.integers(1, 9)))


@examples(12, 400)
def test_a_random_problem_is_exact(count):
    @hypothesis.settings(max_examples=count, phases=[hypothesis.Phase.generate])
    @hypothesis.given(problems())
    def run(drawn):
        assert_exact(*drawn)

    run()


@triton.jit
def _mark_place(tile, place):
    return tile * 0 + (place.t * 32 + place.h * 1024 + place.w)


@pytest.mark.sweep
def test_an_epilogue_of_a_2d_layer_sees_the_volumes_own_axes(monkeypatch):
    """The kernels take such a layer's t for their h."""
    monkeypatch.setattr(ConvPass, "_epilogues", lambda *_: [Epilogue(_mark_place)])
    operands = IMAGE.random_operands(float16, "channels_last", torch.Generator(DEVICE))
    with hopper(), preferring(WIDE), launched_kernels() as launched:
        output = IMAGE.in_voxkern(*operands[:3])
    assert KERNELS[WIDE] in launched
    assert torch.equal(
        output.cpu(), (32 * torch.arange(11)[:, None] + torch.arange(19)).half().expand_as(output)
    )


class Stage(nn.Module):
    """A U-Net's stage, whose norms, concatenation and strided layer the back end hands to the kernels."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv3d(16, 16, 3, padding=1), nn.Conv3d(32, 16, 3, padding=1)
        self.down, self.up = nn.Conv3d(16, 32, 3, 2, 1), nn.ConvTranspose3d(32, 16, 2, 2)
        self.norm = nn.InstanceNorm3d(16, affine=True)

    def forward(self, volume):
        skip = nn.functional.silu(self.norm(self.first(volume)))
        return self.last(torch.cat([self.up(self.down(skip)), skip], 1)) + volume


@pytest.mark.sweep
def test_a_compiled_model_is_as_accurate_as_with_the_portable_kernels():
    model, volume = Stage().to(DEVICE, float16), torch.randn(2, 16, 4, 6, 18, device=DEVICE).half()

    def step(model, volume):
        output = model(volume)
        weights = [value for name, value in model.named_parameters() if name.endswith("weight")]
        return [output, *torch.autograd.grad(output, weights, volume)]

    def errors(*algorithms):
        torch.compiler.reset()
        with hopper(), preferring(*algorithms), launched_kernels() as launched:
            results = step(torch.compile(model, backend="voxkern"), volume)
        assert {KERNELS[algorithm] for algorithm in algorithms} <= set(launched)
        return torch.stack([(result - right).norm() for result, right in zip(results, exact, strict=True)])

    exact = step(copy.deepcopy(model).double(), volume.double())
    assert (errors(NARROW, WIDE, WGRAD) <= 2 * errors()).all()
