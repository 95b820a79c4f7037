"""`voxkern inspect`."""

import dataclasses
from typing import Annotated, Any

import typer

from voxkern import testing
from voxkern.cli import output, selection
from voxkern.cli.output import AsJson, Exit
from voxkern.cli.selection import Layout, LayoutOption, Names, Shapes
from voxkern.runtime import dispatch
from voxkern.runtime.device import Target
from voxkern.runtime.launch import Launch
from voxkern.runtime.resources import UnreadableBinaryError, resources
from voxkern.testing._ideal_time import ideal_us
from voxkern.testing._wgmma_loop import read_wgmma_loop
from voxkern.tuning.interface import Pass
from voxkern.tuning.lookup import config_for

_HEADINGS = ["Kernel", "Programs", "Registers", "Spilled B", "Shared KiB", "Serialised", "Loads, B"]
_WGMMA_HEADINGS = ["Main loop of", "wgmma", "Drains", "Loads during wgmma", "wgmma during a copy"]


def inspect(
    names: Names = None,
    shapes: Shapes = None,
    arch: Annotated[str, typer.Option(help=f"One of {', '.join(testing._GPUS)}.")] = "sm_90",
    layout: LayoutOption = Layout.contiguous,
    as_json: AsJson = False,
) -> None:
    """Compile a workload for an architecture, and show what its kernels need. It takes no GPU.

    Loads are those of the tensor-core loop, where there is one. For sm_90 it also gives each pass's ideal
    time on an H100, and counts what one trip of that loop does: its wgmma, its drains (waits for every wgmma
    in flight), the loads that it issues while a wgmma is in flight, and the fewest wgmma that it issues
    between an asynchronous copy and the wait for that copy.

    Example: `voxkern inspect nnunet-32 --arch sm_90`
    """
    workloads = selection.chosen(names, shapes, as_json)
    if not workloads:
        output.fail(Exit.BAD_INPUT, "say what to inspect: a workload such as nnunet-32, or --shapes", as_json)
    if arch not in testing._GPUS:
        output.fail(
            Exit.BAD_INPUT, f"--arch must be one of {', '.join(testing._GPUS)}, but got {arch!r}", as_json
        )
    output.require_triton(as_json)
    with testing.compile_for(arch):
        target = dispatch.current_target()
        assert target is not None
        todo = selection.titled_passes(workloads, layout, target.gpu)
        try:
            rows = [
                {"name": title, **_read_pass(pass_, target)}
                for title, pass_ in output.with_progress(todo, lambda item: item[0])
            ]
        except UnreadableBinaryError as error:
            output.fail(Exit.UNAVAILABLE, f"{error}. The CUDA toolkit has it", as_json)

    if as_json:
        output.print_json({"arch": arch, "passes": rows})
        return
    for row in rows:
        typer.echo(f"\n{row['name']}: {output.settings_text(row['config'])}")
        if row["ideal_us"] is not None:
            typer.echo(f"Ideal time on an H100, from its data sheet: {row['ideal_us']:,.1f} us")
        output.print_table(_HEADINGS, map(_cells, row["kernels"]))
        if with_wgmma := [reading for reading in row["kernels"] if reading["wgmma_loop"]]:
            typer.echo()
            output.print_table(_WGMMA_HEADINGS, map(_wgmma_cells, with_wgmma))


def _read_pass(pass_: Pass, target: Target) -> dict[str, Any]:
    config = config_for(pass_, target.gpu)
    distinct = {launch.kernel.hash: launch for launch in pass_.plan(config).compile()}
    return {
        "config": dataclasses.asdict(config),
        "ideal_us": ideal_us(pass_.useful_work()) if target.gpu.arch == "sm_90" else None,
        "kernels": [_read_kernel(launch) for launch in distinct.values()],
    }


def _read_kernel(launch: Launch) -> dict[str, Any]:
    from voxkern.testing import _machine_code as machine_code  # It imports Triton.

    kernel = launch.kernel
    reading = {"kernel": kernel.name, "programs": launch.programs, **resources(kernel)._asdict()}
    reading |= {"serialised_wgmma": None, "loads": None, "loop_cost": None, "wgmma_loop": None}
    if "cubin" in kernel.asm:
        loop = machine_code.main_loop(kernel)
        loads = machine_code.global_loads(loop or machine_code.instructions(kernel))
        cost, wgmma_loop = machine_code.loop_cost(loop), read_wgmma_loop(loop)
        reading |= {
            "serialised_wgmma": machine_code.ptxas_report(kernel).serialises_wgmma,
            "loads": [
                {"bytes": width, "asynchronous": asynchronous} for width, asynchronous in sorted(loads)
            ],
            "loop_cost": cost and round(cost, 2),
            "wgmma_loop": wgmma_loop and wgmma_loop._asdict(),
        }
    return reading


def _cells(reading: dict[str, Any]) -> list[object]:
    loads = ", ".join(f"{load['bytes']}{' async' * load['asynchronous']}" for load in reading["loads"] or [])
    return [
        reading["kernel"].removesuffix("_kernel"),
        reading["programs"],
        reading["registers"],
        reading["spilled_bytes"],
        f"{reading['shared_memory'] / 1024:.0f}",
        {None: None, True: "YES", False: "no"}[reading["serialised_wgmma"]],
        loads or None,
    ]


def _wgmma_cells(reading: dict[str, Any]) -> list[object]:
    loop = reading["wgmma_loop"]
    return [
        reading["kernel"].removesuffix("_kernel"),
        loop["wgmma"],
        loop["drains"],
        f"{loop['loads_during_wgmma']} of {loop['loads']}",
        loop["wgmma_during_copy"],
    ]
