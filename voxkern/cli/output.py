"""Output for every command. Results go to standard output, and progress and errors to standard error."""

import enum
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, NoReturn, TypeVar

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from voxkern.runtime import device

_Item = TypeVar("_Item")

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, for scripts.")]


class Exit(enum.IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    UNAVAILABLE = 3
    OUT_OF_TIME = 4


def say(message: str) -> None:
    typer.echo(f"voxkern: {message}", err=True)


def fail(code: Exit, message: str, as_json: bool) -> NoReturn:
    say(message)
    if as_json:
        print_json({"error": message})
    raise typer.Exit(code)


def require_triton(as_json: bool) -> None:
    if reason := device.why_no_triton():
        fail(Exit.UNAVAILABLE, reason, as_json)


def print_json(value: dict[str, Any]) -> None:
    typer.echo(json.dumps(value, indent=1, allow_nan=False))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*("-" if cell is None else str(cell) for cell in row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # Keep each row on one line, for grep.
    console.print(table)


def settings_text(settings: dict[str, Any]) -> str:
    return " ".join(
        f"{name}={','.join(map(str, value)) if isinstance(value, list | tuple) else value}"
        for name, value in settings.items()
    )


def with_progress(items: Sequence[_Item], describe: Callable[[_Item], str]) -> Iterator[_Item]:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    description = TextColumn("{task.description}", markup=False)
    columns = description, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("", total=len(items))
        for number, item in enumerate(items, start=1):
            progress.update(task, description=describe(item))
            if not console.is_terminal:
                console.print(f"[{number}/{len(items)}] {describe(item)}")
            yield item
            progress.advance(task)
