"""Runs a convolution on a back end and holds its four results to the accuracy bound."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import voxkern
from voxkern.ops.runner import Runner
from voxkern.portable import conv as portable
from voxkern.portable import coords as portable_coords
from voxkern.portable import interpolate as portable_interpolate
from voxkern.portable import interpolate_argmax as portable_argmax
from voxkern.portable import pool as portable_pool
from voxkern.portable.norm import passes as portable_norm
from voxkern.portable.simnets import passes as portable_simnets
from voxkern.runtime.plan import Plan, map_tensors, tensors_in
from voxkern.workloads import catalogue
from voxkern.workloads.accuracy import shares_of_bound
from voxkern.workloads.causal import CausalLayer
from voxkern.workloads.conv import ConvLayer, all_passes
from voxkern.workloads.transposed import TransposedLayer

ROOT = Path(__file__).parents[1]
TWO_RANKS = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FORMATS = [torch.contiguous_format, torch.channels_last_3d]
SLOWEST = (pytest.mark.sweep, pytest.mark.exhaustive)
ARCHS = ["sm_80", "sm_86", "sm_90", "sm_100", "gfx942"]
EMULATED_ARCH = None  # set by `pytest --emulate`


def sampled(*columns, every=1):
    """Every combination, as parameters. The sweep takes one for `every` few entries of the first column."""
    rests = list(itertools.product(*columns[1:]))
    return [
        pytest.param(
            first, *rest, marks=SLOWEST[: 1 if (at, 0) == (row // every % len(rests), row % every) else 2]
        )
        for row, first in enumerate(columns[0])
        for at, rest in enumerate(rests)
    ]


def examples(in_sweep, in_all):
    """The `count` of a slow random test's examples."""
    runs = [pytest.param(in_sweep, marks=SLOWEST[0]), pytest.param(in_all, marks=SLOWEST)]
    return pytest.mark.parametrize("count", runs)


def short_id(value):
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype | torch.memory_format) else None


@contextlib.contextmanager
def poisoned():
    """`torch.empty` gives NaN, so an entry that nothing wrote shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)  # some of torch's GPU kernels are not
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def kernels():
    """The Triton kernels, on the GPU if there is one, else in the interpreter. A fallback fails."""
    if EMULATED_ARCH:
        return emulated(EMULATED_ARCH)
    return _without_fallback(voxkern.backend("triton") if DEVICE == "cuda" else voxkern.testing.interpret())


def without_float32_casts():
    """Wan upsamples in float32 whatever its dtype, which would show the order of a gradient's sums."""
    return mock.patch.object(torch.Tensor, "float", lambda tensor: tensor)


def emulated(arch="sm_90", **options):
    """The compiled kernels, in the emulator, with the options of `emulate`. A fallback fails."""
    from tests import emulator  # imports Triton

    if reason := emulator.why_unavailable():
        pytest.skip(reason)
    return _without_fallback(emulator.emulate(arch, **options))


@contextlib.contextmanager
def _without_fallback(back_end):
    fell_back = mock.Mock(side_effect=AssertionError("the op fell back to torch"))
    with (
        back_end as target,
        mock.patch.multiple(portable, forward=fell_back, backward=fell_back),
        mock.patch.multiple(
            portable_coords, add_coords=fell_back, forward=fell_back, coordinate_gradient=fell_back
        ),
        mock.patch.multiple(
            portable_pool,
            max_forward=fell_back,
            max_backward=fell_back,
            avg_forward=fell_back,
            avg_backward=fell_back,
        ),
        mock.patch.multiple(portable_interpolate, forward=fell_back, backward=fell_back),
        mock.patch.multiple(portable_argmax, forward=fell_back),
        mock.patch.multiple(portable_norm, forward=fell_back, backward=fell_back),
        mock.patch.multiple(portable_simnets, forward=fell_back, backward=fell_back),
    ):
        yield target


def run_launcher(launcher, *arguments, **keywords):
    """Build a launcher's plan for the tensors among its arguments, and run it on them."""
    values = arguments, list(keywords.values())
    tensors = list(tensors_in(values))
    plan = Plan(tensors)
    stand_ins = iter(plan.operands)
    arguments, named = map_tensors(lambda _: next(stand_ins), values)
    launcher(plan, *arguments, **dict(zip(keywords, named, strict=True)))
    plan.finish([])
    plan.run(tensors)
    return plan


def only_cached_plans():
    return mock.patch.object(Runner, "build", side_effect=AssertionError("a plan was built"))


def called_ops(run):
    """The names of the ops that `run` calls, less those that one of ours calls."""
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        run()

    def is_inside_ours(call):
        return call is not None and (call.name.startswith("voxkern::") or is_inside_ours(call.cpu_parent))

    return [call.name for call in recorded.events() if not is_inside_ours(call.cpu_parent)]


def torch_path():
    return voxkern.backend("torch")


class _WithOperands:
    def operands(self, dtype, memory_format=torch.contiguous_format, device=DEVICE, make=torch.randn):
        empty = self.new_operands(dtype, memory_format, device)
        return [operand.copy_(make(operand.shape, dtype=dtype, device=device)) for operand in empty]


class Case(_WithOperands, ConvLayer):
    pass


class Transposed(_WithOperands, TransposedLayer):
    pass


class Causal(_WithOperands, CausalLayer):
    pass


def workloads(*groups):
    """The layers of real models, as {name: (case, dtype)}."""
    chosen = catalogue.select(catalogue.built_in(), groups)
    kinds = {ConvLayer: Case, TransposedLayer: Transposed, CausalLayer: Causal}
    return {one.name: (kinds[type(one.layer)](**vars(one.layer)), one.dtype) for one in chosen}


def compile_passes(case, dtype, arch, memory_format=torch.contiguous_format):
    """The kernels of every launch of the forward and backward passes."""
    with voxkern.testing.compile_for(arch) as compiled:
        all_passes(case.in_voxkern, case.new_operands(dtype, memory_format, "cpu"))
    return compiled


def assert_accurate(case, operands, results):
    """A result that is None is not checked."""
    shares = shares_of_bound(case, operands, results)
    assert max(shares.values()) <= 1, f"{case} in {operands[0].dtype}: {shares}"


def check(case, operands, back_end=kernels):
    with back_end(), poisoned():
        results = all_passes(case.in_voxkern, operands)
    assert_accurate(case, operands, results)
    return results


def python(*arguments, **options):
    """A new Python process that imports this checkout."""
    # pytest-benchmark turns itself off in what looks like an xdist worker.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, **options)


def conv_vectors(*ops):
    """Results of the original programs, as parameters of (keyword arguments, {name: tensor})."""
    cases = json.loads((ROOT / "tests/vectors/conv.json").read_text())
    with np.load(ROOT / "tests/vectors/conv.npz") as stored:
        arrays = {name: torch.from_numpy(stored[name]).to(DEVICE) for name in stored}
    return [
        pytest.param(
            case["kwargs"],
            {
                name.partition("/")[2]: array
                for name, array in arrays.items()
                if name.startswith(f"{case['id']}/")
            },
            id=case["id"],
        )
        for case in cases
        if case["op"] in ops
    ]
