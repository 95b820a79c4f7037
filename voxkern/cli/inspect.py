"""`voxkern inspect`."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

from voxkern import testing
from voxkern.cli import output, selection
from voxkern.cli.output import AsJson, Exit
from voxkern.cli.selection import Layout, LayoutOption, Names, Shapes
from voxkern.runtime import dispatch
from voxkern.runtime.device import Target
from voxkern.runtime.launch import Launch, compile_only
from voxkern.runtime.resources import resources
from voxkern.tuning.interface import Pass
from voxkern.tuning.lookup import config_for
from voxkern.workloads import bounds

if TYPE_CHECKING:
    from voxkern.testing._bound import Estimate

_HEADINGS = ["Kernel", "Programs", "Registers", "Spilled B", "Shared KiB", "Serialised", "Loads, B"]
_ESTIMATES = ("ideal_us", "bound_us", "cautious_us", "bound_by")


def inspect(
    names: Names = None,
    shapes: Shapes = None,
    arch: Annotated[str, typer.Option(help=f"One of {', '.join(testing._GPUS)}.")] = "sm_90",
    layout: LayoutOption = Layout.contiguous,
    as_json: AsJson = False,
) -> None:
    """Compile a workload for an architecture, and show what its kernels need. It takes no GPU.

    For sm_90 it also estimates each pass's time on an H100: the ideal for any kernel, a lower bound for
    these kernels, the resource that sets that bound, and a more cautious figure. A timing overrules them.
    Loads are those of the tensor-core loop, where there is one.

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
        rows = [
            {"name": title, **_read_pass(pass_, target)}
            for title, pass_ in output.with_progress(todo, lambda item: item[0])
        ]

    if as_json:
        output.print_json({"arch": arch, "passes": rows})
        return
    for row in rows:
        typer.echo(f"\n{row['name']}: {output.settings_text(row['config'])}")
        if row["bound_us"] is not None:
            typer.echo(
                f"Estimates for an H100: ideal {row['ideal_us']:,.1f} us, bound {row['bound_us']:,.1f} us "
                f"(by {row['bound_by']}), cautious {row['cautious_us']:,.1f} us"
            )
        output.print_table(_HEADINGS, map(_cells, row["kernels"]))


def _read_pass(pass_: Pass, target: Target) -> dict[str, Any]:
    config = config_for(pass_, target.gpu)
    with compile_only() as launches:
        pass_.run(config, pass_.new_operands("meta"))  # a volume may be larger than this machine's memory
    distinct = {launch.kernel.hash: launch for launch in launches}
    found = bounds.estimate_for(target.gpu, pass_, config)
    figures = found and (found.ideal_us, found.bound_us, found.cautious_us, found.binding)
    useful_share = _useful_share(pass_, found) if found else None
    return {
        "config": dataclasses.asdict(config),
        **dict(zip(_ESTIMATES, figures or [None] * len(_ESTIMATES), strict=True)),
        "kernels": [_read_kernel(launch, useful_share) for launch in distinct.values()],
    }


def _useful_share(pass_: Pass, found: "Estimate") -> float | None:
    """How much of the tensor cores' work is not tile padding."""
    done = sum(launch.dot_flops for launch in found.launches)
    work = pass_.useful_work()
    return min(1, work.flops * (3 if work.unit == "tf32x3" else 1) / done) if done else None


def _read_kernel(launch: Launch, useful_share: float | None) -> dict[str, Any]:
    from voxkern.testing import _machine_code as machine_code  # imports Triton

    kernel = launch.kernel
    reading = {"kernel": kernel.name, "programs": launch.programs, **resources(kernel)._asdict()}
    reading |= {"serialised_wgmma": None, "loads": None, "loop_cost": None}
    if "cubin" in kernel.asm:
        loop = machine_code.main_loop(kernel)
        loads = machine_code.global_loads(loop or machine_code.instructions(kernel))
        cost = machine_code.loop_cost(loop, useful_share) if useful_share else None
        reading |= {
            "serialised_wgmma": machine_code.ptxas_report(kernel).serialises_wgmma,
            "loads": [
                {"bytes": width, "asynchronous": asynchronous} for width, asynchronous in sorted(loads)
            ],
            "loop_cost": cost and round(cost, 2),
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
