"""What the emulated tests share, and all that they need of voxkern's and Triton's private names."""

import contextlib
from unittest import mock

import pytest
import torch
import triton

from tests.harness import SLOWEST, only_cached_plans
from voxkern.runtime import launch
from voxkern.tuning import lookup
from voxkern.workloads.conv import LAYOUTS
from voxkern.workloads.interpolate import InterpolationLayer
from voxkern.workloads.norm import NormLayer
from voxkern.workloads.pool import PoolLayer
from voxkern.workloads.simnets import PatchLayer

EMULATED_ARCHS = ["sm_80", "sm_90"]


def selected(runs, quick=(), sweep=(), versions=()):
    """Tuples as parameters. Those that no selection names are left to `make exhaustive`."""
    marks = {
        **dict.fromkeys(quick, ()),
        **dict.fromkeys(sweep, pytest.mark.sweep),
        **dict.fromkeys(versions, pytest.mark.versions),
    }
    parameters = [pytest.param(*run, marks=marks.pop(run, SLOWEST)) for run in runs]
    assert not marks, f"there is no such run: {list(marks)}"
    return parameters


def empty_operands(layer, dtype, layout):
    """Pages that nothing touches cost no memory."""
    if not isinstance(layer, NormLayer | PatchLayer | PoolLayer | InterpolationLayer):
        return layer.new_operands(dtype, LAYOUTS[layout], "cpu")
    operands = [torch.empty(shape, dtype=dtype) for shape in layer.shapes]
    if layout == "channels_last":
        for at in 0, -1:
            channels_last = torch.channels_last if operands[at].dim() == 4 else torch.channels_last_3d
            operands[at] = torch.empty_like(operands[at], memory_format=channels_last)
    return operands


@contextlib.contextmanager
def launched_kernels():
    """Lists the name of each kernel that reaches Triton's launcher."""
    names = []

    def note(launch):
        names.append(launch.get()["name"])

    triton.knobs.runtime.launch_enter_hook.add(note)
    try:
        yield names
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(note)


@contextlib.contextmanager
def stubbed_launches():
    """Lists the name of each kernel that is launched, and neither compiles nor runs it."""
    names = []

    def note(kernel, programs, arguments, constants):
        names.append(kernel.fn.__name__)

    with mock.patch.object(launch, "start", note), mock.patch("voxkern.runtime.compiling.compile_ahead"):
        yield names


@contextlib.contextmanager
def only_bound_plans():
    """Fails if a plan is built, or if a kernel is launched in Triton's ordinary way."""
    with only_cached_plans(), mock.patch.object(launch, "start", side_effect=AssertionError("not bound")):
        yield


@contextlib.contextmanager
def configs_of(workload, layout, gpu):
    """Every layer gets the configs of `workload`, so that a small volume runs a full-sized one's tiles."""
    passes = workload.passes(layout, gpu)
    configs = {(type(pass_), pass_.name): pass_.default_config(gpu) for pass_ in passes}
    with contextlib.ExitStack() as stack:
        for kind in {type(pass_) for pass_ in passes}:

            def default_config(pass_, gpu, usual=kind.default_config):
                return configs.get((type(pass_), pass_.name)) or usual(pass_, gpu)

            stack.enter_context(mock.patch.object(kind, "default_config", default_config))
        yield


def tune(workload, layout, index, target, most_candidates=None):
    """Search the candidates of one of its passes. Returns those, and the winner."""
    pass_ = workload.passes(layout, target.gpu)[index]
    candidates = pass_.candidates(target.gpu)[:most_candidates]
    with mock.patch.object(type(pass_), "candidates", return_value=candidates):
        return candidates, lookup.tune(pass_, target).config
