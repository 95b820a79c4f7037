"""Triton's disk cache keys a constant by its repr, which must therefore change whenever its meaning does."""

from collections import defaultdict
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import voxkern
from tests.harness import python
from voxkern.kernels.constant import Constant
from voxkern.kernels.conv.igemm.fprop import implicit_gemm_kernel
from voxkern.kernels.conv.window import Window
from voxkern.runtime import dispatch, launch
from voxkern.runtime.plan_cache import forget_plans
from voxkern.workloads import catalogue
from voxkern.workloads.conv import LAYOUTS


@pytest.mark.versions
def test_the_disk_cache_does_not_serve_the_old_binary_after_a_property_is_edited(monkeypatch):
    def compiled_in_a_new_process():
        monkeypatch.setattr(
            implicit_gemm_kernel, "device_caches", defaultdict(implicit_gemm_kernel.create_binder)
        )
        forget_plans()
        with voxkern.testing.compile_for("sm_90") as kernels:
            voxkern.conv3d(torch.empty(1, 16, 2, 4, 4).half(), torch.empty(16, 16, 1, 3, 3).half(), padding=1)
        forget_plans()
        return kernels[-1].asm["ptx"]

    old = compiled_in_a_new_process()
    monkeypatch.setattr(Window, "is_rigid", property(lambda self: False))
    assert compiled_in_a_new_process() != old


@pytest.mark.versions
def test_a_repr_follows_the_source_of_the_functions_that_it_holds():
    class Holder(Constant):
        function: object
        functions: tuple

    @triton.jit
    def step(x):
        return x + 1

    old = step

    @triton.jit
    def step(x):
        return x + 2

    assert repr(old) == repr(step)
    assert len({repr(Holder(first, (second,))) for first in (old, step) for second in (old, step)}) == 4


def leaves(value):
    if isinstance(value, tuple):
        return [leaf for member in value for leaf in leaves(member)]
    if isinstance(value, Constant):
        return [value, *leaves(tuple(vars(value).values()))]
    return leaves(value.value) if isinstance(value, tl.constexpr) else [value]


def test_every_launch_of_every_workload_takes_only_what_the_cache_can_tell_apart(monkeypatch):
    monkeypatch.setattr(launch, "start", start := mock.Mock())
    with voxkern.testing.compile_for("sm_90"):
        gpu = dispatch.current_target().gpu
        voxkern.add_coords(torch.empty(1, 1, 2, 2))
        for workload in catalogue.built_in():
            for pass_ in (one for layout in LAYOUTS for one in workload.passes(layout, gpu)):
                pass_.run(pass_.default_config(gpu), pass_.new_operands("meta"))
    forget_plans()
    launches = [call.args for call in start.call_args_list]
    assert {kernel.fn.__module__.split(".")[2] for kernel, *_ in launches} >= {
        "conv",
        "coords",
        "pool",
        "simnets",
    }
    known = torch.Tensor | int | float | str | None | tl.dtype | triton.JITFunction | Constant
    for kernel, _, arguments, constants in launches:
        for leaf in leaves((*arguments, *constants.values())):
            assert isinstance(leaf, known), f"{kernel} takes {leaf!r}"


@pytest.mark.sweep
def test_configs_and_heuristics_import_without_triton():
    modules = [
        "conv.algorithms",
        *(
            "coords.config",
            "interpolate.config",
            "pool.config",
            "simnets.config",
            "simnets.heuristic",
            "vectors",
        ),
    ]
    imports = "; ".join(f"import voxkern.kernels.{name}" for name in modules)
    finished = python("-c", f"import sys; sys.modules['triton'] = None; {imports}")
    assert finished.returncode == 0, finished.stderr
