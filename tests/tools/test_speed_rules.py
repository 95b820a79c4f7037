"""What the compiler makes of every workload's default configs on sm_90.

These are proxies for speed. A config that is measured faster on a GPU overrules them, so none is read.
The rule against races with a wgmma is about correctness, so it binds the shipped configs too.
"""

import pytest

import voxkern
from voxkern.runtime import dispatch
from voxkern.runtime.resources import resources
from voxkern.runtime.settings import tf32_allowed
from voxkern.testing import _GPUS
from voxkern.testing._machine_code import global_loads, main_loop, ptxas_report
from voxkern.tuning import store
from voxkern.tuning.hazards import wgmma_hazards
from voxkern.tuning.lookup import config_for
from voxkern.workloads import catalogue
from voxkern.workloads.conv import LAYOUTS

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
H100 = _GPUS["sm_90"]
MATRIX_PASSES = ("forward", "input_gradient", "weight_gradient")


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
    config = pass_.default_config(H100)
    if config.num_warps == 8 or config.block_n * config.block_k < 8 * 32 * config.num_warps:
        # A narrow tile of filters is less than a vector for each thread.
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
                launches = pass_.plan(pass_.default_config(gpu)).compile()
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
    return [line for launch in pass_.plan(config).compile() for line in wgmma_hazards(launch.kernel)]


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


@pytest.mark.parametrize("name", ["nnunet-stem", "nnunet-32", "r3d-64"])
def test_the_moments_epilogue_spills_nothing(name):
    with voxkern.testing.compile_for("sm_90"):
        gpu = dispatch.current_target().gpu
        plain = WORKLOADS[name].passes("channels_last", gpu)[0]
        fused = plain.fused(parts=(plain.geometry.in_channels,), gives_moments=True)
        launches = fused.plan(fused.default_config(gpu)).compile()
    assert {resources(launch.kernel).spilled_bytes for launch in launches} == {0}


@pytest.mark.parametrize("name", ["nnunet-stem", "nnunet-32", "nnunet-cat", "nnunet-down", "nnunet-128"])
def test_with_the_moments_epilogue_a_shipped_config_has_no_race_and_no_spill_in_its_loop(name, monkeypatch):
    monkeypatch.setattr(store, "SHIPPED_FOLDER", SHIPPED_FOLDER)
    plain = WORKLOADS[name].passes("channels_last", H100)[0]
    fused = plain.fused(parts=plain.fusion.parts or (plain.geometry.in_channels,), gives_moments=True)
    with voxkern.testing.compile_for("sm_90"):
        launches = fused.plan(config_for(fused, H100)).compile()
    (kernel,) = (one.kernel for one in launches if "wgmma" in one.kernel.asm["ptx"])
    assert not wgmma_hazards(kernel)
    assert not [line for line in main_loop(kernel) if line.startswith(("LDL", "STL"))]
