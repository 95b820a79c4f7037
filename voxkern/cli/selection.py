"""The options that choose layers, which `tune`, `check` and `inspect` share."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from voxkern._errors import ArgumentError
from voxkern.cli.output import Exit, fail
from voxkern.runtime.device import Gpu
from voxkern.tuning.interface import Pass
from voxkern.workloads import catalogue
from voxkern.workloads.catalogue import Workload
from voxkern.workloads.conv import LAYOUTS


class Layout(enum.StrEnum):
    contiguous = "contiguous"
    channels_last = "channels_last"
    both = "both"

    def names(self) -> list[str]:
        return list(LAYOUTS) if self is Layout.both else [self.value]


Names = Annotated[
    list[str] | None,
    typer.Argument(metavar="WORKLOAD", help="Workloads such as nnunet-32, groups such as narrow, or all."),
]
Shapes = Annotated[Path | None, typer.Option(help="A JSON file that lists layers of your own.")]
LayoutOption = Annotated[Layout, typer.Option(help="The memory format.")]


def shape_flag(name: str, help: str, metavar: str = "INTS") -> Any:
    return typer.Option(name, help=help, metavar=metavar, rich_help_panel="One shape")


def chosen(
    names: list[str] | None, shapes: Path | None, as_json: bool, flags: dict[str, Any] | None = None
) -> list[Workload]:
    """Return all the requested workloads, so that bad ones are refused before any work starts."""
    try:
        workloads = catalogue.select(catalogue.built_in(), names or [])
        if shapes is not None:
            workloads += catalogue.from_file(shapes)
        if row := {name: _parse(value) for name, value in (flags or {}).items() if value is not None}:
            workloads.append(catalogue.from_row(row))
    except (ArgumentError, TypeError) as error:
        fail(Exit.BAD_INPUT, str(error), as_json)
    return workloads


def titled_passes(workloads: list[Workload], layout: Layout, gpu: Gpu) -> list[tuple[str, Pass]]:
    return [
        (f"{workload.name} {name} {title}", pass_)
        for workload in workloads
        for name in layout.names()
        for title, pass_ in workload.named_passes(name, gpu).items()
    ]


def _parse(value: Any) -> Any:
    """Parse 3,3,1 or 3x3x1 as a list. Anything else passes through, for the layer's checks to report."""
    try:
        numbers = [int(part) for part in value.replace("x", ",").split(",")]
    except (ValueError, AttributeError):
        return value
    return numbers if len(numbers) > 1 else numbers[0]
