"""What the compiler makes of every workload's default configs on sm_90.

These are proxies for speed. A config that is measured faster on a GPU overrules them, so none is read.
"""

import pytest

import voxkern
from voxkern.runtime import dispatch
from voxkern.runtime.launch import compile_only
from voxkern.runtime.resources import resources
from voxkern.testing._machine_code import global_loads, loop_cost, main_loop, ptxas_report
from voxkern.workloads import catalogue
from voxkern.workloads.conv import LAYOUTS

pytestmark = [pytest.mark.sweep, pytest.mark.speed_rules]
WORKLOADS = {workload.name: workload for workload in catalogue.built_in()}
HELPERS = {"pack_kernel", "unfold_kernel", "split_sum_kernel", "finish_kernel", "zone_table_kernel"}
MATRIX_PASSES = ("forward", "input_gradient", "weight_gradient")


def most_loop_cost(workload, pass_name):
    is_half_conv = workload.dtype.itemsize == 2 and workload.group in ("narrow", "dense", "causal", "stem")
    is_wide = is_half_conv and min(workload.layer.input[1], workload.layer.filters) >= 128
    if not (is_wide or workload.group == "narrow"):
        return None
    return {"forward": 0.7 if is_wide else 1.2, "weight_gradient": 1.5}.get(pass_name)


def broken_rules(workload, pass_, launch):
    # The report assembles the kernel again, and one with no stack and no wgmma has nothing to report.
    if resources(launch.kernel).spilled_bytes or "wgmma" in launch.kernel.asm["ptx"]:
        report = ptxas_report(launch.kernel)
        if report.spilled_bytes:
            yield f"spills {report.spilled_bytes} bytes"
        if report.serialises_wgmma:
            yield "serialises wgmma"
    if launch.kernel.name in HELPERS or pass_.name not in MATRIX_PASSES:
        return
    loop = main_loop(launch.kernel)
    loads, is_half = global_loads(loop), workload.dtype.itemsize == 2
    if workload.group == "stem":
        are_wide = loads and all(size >= 8 and is_asynchronous for size, is_asynchronous in loads)
    else:
        are_wide = loads == {(16, True)} or not (is_half and workload.group in ("narrow", "dense", "causal"))
    if not are_wide:
        yield f"loads {loads}"
    if (most := most_loop_cost(workload, pass_.name)) and (
        cost := loop_cost(loop, pass_.useful_share(launch))
    ) > most:
        yield f"has a loop cost of {cost:.2f}"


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
                if programs < gpu.sm_count:
                    broken.append(f"{layout} {pass_.name} has {programs} programs")
                for launch in launches:
                    if launch.kernel.hash not in seen:
                        seen.add(launch.kernel.hash)
                        title = f"{layout} {pass_.name} {launch.kernel.name}"
                        broken += [f"{title} {rule}" for rule in broken_rules(workload, pass_, launch)]
    assert seen
    assert not broken, "\n".join(broken)
