"""Every form of every kernel, compiled and emulated, through the public ops and against the reference."""

import contextlib
import itertools
import re
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import voxkern
import voxkern.kernels
from tests import harness
from tests.compiled.harness import (
    EMULATED_ARCHS,
    configs_of,
    empty_operands,
    launched_kernels,
    only_bound_plans,
    selected,
    stubbed_launches,
)
from tests.conv import test_causal, test_forms, test_values
from tests.harness import emulated, poisoned
from tests.norm import harness as norm
from tests.pool import harness as pool
from tests.simnets import harness as simnets
from tests.simnets.test_values import LAYERS as PATCH_LAYERS
from voxkern.reference.coords import add_coords
from voxkern.runtime.settings import tf32_allowed
from voxkern.workloads import catalogue
from voxkern.workloads.accuracy import labels_share_of_bound
from voxkern.workloads.catalogue import Workload
from voxkern.workloads.checks import Check, standard_checks
from voxkern.workloads.conv import LAYOUTS, all_passes
from voxkern.workloads.interpolate import ArgmaxLayer, InterpolationLayer
from voxkern.workloads.norm import NormLayer
from voxkern.workloads.pool import PoolLayer
from voxkern.workloads.simnets import PatchLayer


@dataclass(frozen=True)
class Form:
    """A small layer that runs with the configs, the dtype and the options of a check."""

    check: Check
    layer: object
    patch_form: str = "default"

    @classmethod
    def reduced(cls, check):
        full = check.workload.layer
        if isinstance(full, NormLayer | PoolLayer | InterpolationLayer):
            return cls(check, full.reduced())
        if isinstance(full, PatchLayer):
            return cls(check, full.with_output(2, (6, 7)))
        is_wide = max(full.input[1], full.filters) > 64 or max(full.stride) > 2
        return cls(check, full.with_output(1, (2, 5, 6) if is_wide else (3, 9, 16)))

    @classmethod
    def of(cls, layer, dtype, layout, patch_form="default"):
        return cls(Check(Workload("", "", layer, dtype), layout), layer, patch_form)

    def operands(self, seed):
        dtype, layout = self.check.workload.dtype, self.check.layout
        generator = torch.Generator().manual_seed(seed)
        if isinstance(self.layer, NormLayer | PatchLayer | PoolLayer | InterpolationLayer):
            operands = self.layer.random_operands(dtype, layout, generator)
        else:
            operands = [one.normal_(generator=generator) for one in empty_operands(self.layer, dtype, layout)]
        for operand in operands[:2]:
            operand.mul_(self.check.spread)
        if self.check.tf32:  # operands that TF32 holds exactly keep the bound as tight as without it
            operands = [operand.copy_(operand.half()) for operand in operands]
        if self.check.learns_epsilon:
            operands.insert(2, torch.tensor(1.0 + seed))
        return operands

    def results(self, operands):
        if isinstance(self.layer, ArgmaxLayer):
            return self.layer.in_voxkern(operands[0])
        return all_passes(self.layer.in_voxkern, operands)

    def assert_accurate(self, operands, results):
        if isinstance(self.layer, ArgmaxLayer):
            assert labels_share_of_bound(self.layer, operands[0], results) <= 1
        else:
            family = simnets if isinstance(self.layer, PatchLayer) else harness
            family.assert_accurate(self.layer, operands, results)

    @contextlib.contextmanager
    def emulated(self, arch):
        with (
            tf32_allowed(self.check.tf32),
            tf32_allowed(matmul=False),
            simnets.in_form(self.patch_form),
            emulated(arch) as target,
            configs_of(self.check.workload, self.check.layout, target.gpu),
            poisoned(),
        ):
            yield


def conv_forms(family, cases):
    kinds = itertools.cycle([(torch.float16, "contiguous"), (torch.bfloat16, "channels_last")])
    volumes = {name: case for name, case in cases.items() if len(case.kernel) == 3}  # as every workload is
    return {f"{family}/{name}": Form.of(case, *next(kinds)) for name, case in volumes.items()}


def all_forms():
    forms = {check.workload.name: Form.reduced(check) for check in standard_checks()}
    del forms["affine"]  # no public function runs it, and tests/graph/test_batch_norm.py emulates it
    forms["tf32"] = replace(forms["tf32"], layer=forms["tf32"].layer.with_output(1, (2, 4, 8)))  # short sums
    forms |= conv_forms("form", test_forms.CASES)
    forms |= conv_forms("conv", test_values.CASES)
    forms |= conv_forms("causal", test_causal.CASES)
    forms |= {f"norm/{name}": Form.of(*variant) for name, variant in norm.VARIANTS.items()}
    forms |= {f"pool/{name}": Form.of(*variant) for name, variant in pool.VARIANTS.items()}
    for (name, layer), patch_form in itertools.product(PATCH_LAYERS.items(), ["matrix", "direct"]):
        forms[f"{patch_form}/{name}"] = Form.of(layer, torch.float32, "contiguous", patch_form)
    for workload, layout in zip(catalogue.built_in(), itertools.cycle(LAYOUTS)):
        forms[f"workload/{workload.name}"] = Form.reduced(Check(workload, layout))
    return forms


FORMS = all_forms()
QUICK = [("form/GEMM: head", "sm_80"), ("avg-pool-border", "sm_80"), ("direct/l1", "sm_90")]
TRITON_VERSIONS = [("diagonal", "sm_90"), ("max-pool", "sm_90")]
SWEEP = [
    ("diagonal", "sm_80"),
    ("wide", "sm_90"),
    ("phases", "sm_90"),
    ("slices", "sm_90"),
    ("form/matrix: split", "sm_80"),
    ("form/GEMM: widening", "sm_90"),
    ("stem", "sm_90"),
    ("up", "sm_90"),
    ("form/depthwise: multiplier", "sm_80"),
    ("causal", "sm_90"),
    ("reflect", "sm_80"),
    ("workload/hunyuan-128", "sm_90"),
    ("tf32", "sm_90"),
    ("coord", "sm_90"),
    ("norm-instance", "sm_90"),
    ("norm-group", "sm_80"),
    ("norm-rms", "sm_90"),
    ("matrix/mex", "sm_90"),
    ("matrix/l2", "sm_80"),
    ("mex-pool", "sm_80"),
    ("mex-windowed", "sm_90"),
    ("mixture", "sm_90"),
    ("trilinear", "sm_90"),
    ("resize", "sm_80"),
    ("labels", "sm_90"),
]


@pytest.mark.parametrize(
    ("name", "arch"), selected(itertools.product(FORMS, EMULATED_ARCHS), QUICK, SWEEP, TRITON_VERSIONS)
)
def test_a_first_call_and_its_bound_plan_are_accurate(name, arch):
    form = FORMS[name]
    first, second = form.operands(0), form.operands(1)
    with form.emulated(arch):
        with launched_kernels() as launched:
            first_results = form.results(first)
        with only_bound_plans():
            second_results = form.results(second)
    assert launched
    form.assert_accurate(first, first_results)
    form.assert_accurate(second, second_results)


@pytest.mark.parametrize(
    ("layout", "arch"),
    selected(
        itertools.product(LAYOUTS, EMULATED_ARCHS), [("contiguous", "sm_90")], [("channels_last", "sm_80")]
    ),
)
def test_add_coords_and_its_bound_plan_are_rounded_once(layout, arch):
    first, second = (torch.randn(2, 5, 3, 4, 8).half().to(memory_format=LAYOUTS[layout]) for _ in range(2))
    with emulated(arch), poisoned():
        with launched_kernels() as launched:
            outputs = [voxkern.add_coords(first, radius=True)]
        with only_bound_plans():
            outputs.append(voxkern.add_coords(second, radius=True))
    assert launched == ["add_coords_kernel"]
    for input, output in zip((first, second), outputs, strict=True):
        expected = add_coords(input, True, 0.0, None)
        assert_close(output.double(), expected, rtol=torch.finfo(input.dtype).eps / 2, atol=1e-6)


def test_ci_emulates_every_kernel():
    """A new kernel needs a form in QUICK or SWEEP, or a test of its own as `add_coords_kernel` has."""
    sources = Path(voxkern.kernels.__file__).parent.rglob("*.py")
    sources = [path for path in sources if path.parent.name != "sm90"]  # tests/hopper emulates those
    defined = {
        name for path in sources for name in re.findall(r"^def (\w+_kernel)\(", path.read_text(), re.M)
    }
    with stubbed_launches() as launched:
        for name, arch in QUICK + TRITON_VERSIONS + SWEEP:
            with FORMS[name].emulated(arch):
                FORMS[name].results(FORMS[name].operands(0))
    assert defined - set(launched) == {"add_coords_kernel"}
