"""The compiler's rules for the Hopper kernels, which `make speed-rules` applies on three Tritons."""

import itertools

import pytest

import voxkern
from tests.harness import SLOWEST
from tests.hopper.harness import H100
from voxkern.testing._machine_code import global_loads, instructions, main_loop, ptxas_report
from voxkern.testing._wgmma_loop import read_wgmma_loop
from voxkern.tuning.hazards import wgmma_hazards
from voxkern.workloads import catalogue

WORKLOADS = {workload.name: workload for workload in catalogue.built_in()}
FUSIONS = {"plain": {}, "moments": {"gives_moments": True}, "residual": {"residual": True}}
# These rows have every kernel at its most registers, and every kind of load. CI takes the leading candidates.
IN_CI = {
    *[(name, "plain") for name in ("nnunet-32", "odd-size", "nnunet-down", "nnunet-128", "coord-32")],
    *[("nnunet-cat", "moments"), ("wan-96", "residual"), ("hunyuan-up", "plain")],
}
_FUSED = ["nnunet-32", "nnunet-64-32", "nnunet-cat", "nnunet-128", "nnunet-320", "nnunet-flat", "odd-size"]
_FUSED += ["r3d-64", "wan-96", "wan-384", "hunyuan-128", "hunyuan-up", "nnunet-128-80x192x160"]
_PLAIN = ["nnunet-down", "nnunet-flat-down", "coord-32", "r3d-residual"]
EVERY = [*itertools.product(_FUSED, FUSIONS), *itertools.product(_PLAIN, ["plain"])]


def broken_rules(kernel):
    loop = main_loop(kernel)
    if any(line.startswith(("LDL", "STL")) for line in loop):
        yield "spills in its loop"
    if ptxas_report(kernel).serialises_wgmma:
        yield "serialises wgmma"
    if hazards := wgmma_hazards(kernel):
        yield f"races with a wgmma in {hazards}"
    if (16, True) not in global_loads(loop) or any(size < 8 for size, _ in global_loads(loop)):
        yield f"loads {global_loads(loop)}"
    if read_wgmma_loop(loop).drains > 1:
        yield "drains the tensor cores within a step"
    # The kernels address shared memory themselves, so Triton must have no use for it but `keep_alive`.
    if sum(line.startswith("STS") for line in instructions(kernel)) != 1:
        yield "has shared memory that Triton placed"


def assert_rules_hold(name, fusion, per_algorithm):
    passes = WORKLOADS[name].passes("channels_last", H100)[: 3 if fusion == "plain" else 1]
    broken, seen = [], []
    with voxkern.testing.compile_for("sm_90"):
        for pass_ in (pass_.fused(**FUSIONS[fusion]) for pass_ in passes):
            configs = [config for config in pass_.candidates(H100) if not pass_.is_portable(config)]
            for kind in dict.fromkeys(map(type, configs)):
                for config in [config for config in configs if type(config) is kind][:per_algorithm]:
                    (launch,) = (launch for launch in pass_.plan(config).launches if launch.kernel.is_gluon())
                    seen.append(kernel := launch.compile())
                    broken += [f"{pass_.name} {config} {rule}" for rule in broken_rules(kernel)]
    assert seen
    assert all(kernel.metadata.shared <= H100.shared_memory for kernel in seen)
    assert not broken, "\n".join(broken)


@pytest.mark.sweep
@pytest.mark.speed_rules
@pytest.mark.parametrize(("name", "fusion"), sorted(IN_CI))
def test_the_leading_candidates(name, fusion):
    assert_rules_hold(name, fusion, 1)


@pytest.mark.parametrize(("name", "fusion"), [pytest.param(*row, marks=SLOWEST) for row in EVERY])
def test_every_candidate(name, fusion):
    assert_rules_hold(name, fusion, None)
