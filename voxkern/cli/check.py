"""`voxkern check`."""

import contextlib
import math
from typing import Any

import typer

from voxkern import testing
from voxkern._errors import ArgumentError
from voxkern.cli import output, selection
from voxkern.cli.output import AsJson, Exit
from voxkern.cli.selection import Layout, LayoutOption, Names, Shapes
from voxkern.runtime import dispatch
from voxkern.runtime.device import Target
from voxkern.workloads.checks import Check, hopper_checks, standard_checks


def check(
    names: Names = None, shapes: Shapes = None, layout: LayoutOption = Layout.both, as_json: AsJson = False
) -> None:
    """Run every kernel against the float64 reference: on this GPU, or else in the interpreter.

    With workloads, check the configs that those get instead, on a small volume.
    """
    workloads = selection.chosen(names, shapes, as_json)
    try:
        checks = [Check(workload, name) for workload in workloads for name in layout.names()]
    except ArgumentError as error:
        output.fail(Exit.BAD_INPUT, str(error), as_json)
    output.require_triton(as_json)
    with contextlib.nullcontext() if dispatch.current_target() else testing.interpret():
        target = dispatch.current_target()
        assert target is not None
        if not checks:
            every = standard_checks() + hopper_checks(target.gpu)
            checks = [case for case in every if case.layout in layout.names()]
        rows = [_run(case, target) for case in output.with_progress(checks, lambda case: case.name)]

    where = "the interpreter" if target.device.type == "cpu" else target.gpu.name
    passed = sum(row["passed"] for row in rows)
    if as_json:
        output.print_json({"ran_on": where, "checks": rows})
    else:
        output.print_table(["Check", "Result", "Error, as a share of the bound"], map(_cells, rows))
        typer.echo(f"{passed} of {len(rows)} checks passed, on {where}.")
    if passed < len(rows):
        raise typer.Exit(Exit.FAILED)


def _run(case: Check, target: Target) -> dict[str, Any]:
    try:
        shares = case.run(target)
    except Exception as error:  # A compile error or a bad access is a result to report, like any other.
        return {"name": case.name, "passed": False, "error": f"{type(error).__name__}: {error}"}
    finite = {name: round(share, 3) if math.isfinite(share) else None for name, share in shares.items()}
    return {"name": case.name, "passed": max(shares.values()) <= 1, "share_of_bound": finite}


def _cells(row: dict[str, Any]) -> list[object]:
    shares = (
        f"{name} {'not finite' if share is None else share}"
        for name, share in row.get("share_of_bound", {}).items()
    )
    return [row["name"], "ok" if row["passed"] else "FAILED", row.get("error") or ", ".join(shares)]
