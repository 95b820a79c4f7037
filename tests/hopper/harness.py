"""Runs the Hopper kernels: on the GPU if it is a Hopper, and else in the emulator."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.harness import DEVICE, emulated, kernels
from voxkern.kernels.conv import sm90
from voxkern.passes.conv import ConvPass
from voxkern.runtime import dispatch
from voxkern.runtime.plan_cache import forget_plans
from voxkern.testing import _GPUS

H100 = _GPUS["sm_90"]
NARROW, WIDE, WGRAD = sm90.Narrow(), sm90.Wide(), sm90.Wgrad()
KERNELS = {NARROW: "narrow_kernel", WIDE: "wide_kernel", WGRAD: "halo_wgrad_kernel"}
PORTABLE_KERNELS = {"diagonal_kernel", "implicit_gemm_kernel", "weight_gradient_kernel"}


@contextlib.contextmanager
def hopper():
    if DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    with kernels() if DEVICE == "cuda" else emulated("sm_90"):
        yield dispatch.current_target()


@contextlib.contextmanager
def preferring(*algorithms, programs=5):
    """Each pass takes the first of these that can run it.

    With so few programs, each crosses from one tile and one sample into the next.
    """

    def default_config(pass_, gpu, usual=ConvPass.default_config):
        for algorithm in algorithms:
            if pass_.direction in algorithm.config_types and algorithm.can_run(pass_, gpu):
                return algorithm.default_config(pass_, replace(gpu, sm_count=programs))
        return usual(pass_, gpu)

    forget_plans()
    with mock.patch.object(ConvPass, "default_config", default_config):
        yield


def assert_exact(pass_, config, back_end=hopper):
    """Operands of -1, 0 and 1 have exact sums, so the result must be torch's float32 one, rounded."""
    operands, results = pass_.new_operands(DEVICE), pass_.new_results(DEVICE)
    expected, _ = pass_.prepare_check(operands, H100, torch.Generator(DEVICE).manual_seed(0))
    for result in results:
        result.fill_(torch.nan)
    with back_end() as target, target.launching():
        pass_.run_into(config, operands, results)
    assert torch.equal(results[0], expected.to(pass_.dtype)), (pass_, config)
    if pass_.fusion.gives_moments:
        variance, mean = torch.var_mean(results[0].double(), (2, 3, 4), correction=0)
        torch.testing.assert_close(results[-1], torch.stack([mean, variance], 2).float())
