"""`voxkern configs`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from voxkern.cli import output
from voxkern.cli.output import AsJson, Exit
from voxkern.tuning import store, trials

app = typer.Typer(help="List, show, export and clear tuning files.", no_args_is_help=True)

Match = Annotated[str, typer.Argument(help="Part of a file's name, such as h100.", show_default=False)]


@app.command("list")
def list_files(as_json: AsJson = False) -> None:
    """List the user's and the shipped tuning files. Exits 1 if one cannot be read."""
    rows = [_summary(path) for path in _files("", shipped=True)]
    if as_json:
        output.print_json({"folder": str(store.user_folder()), "files": rows})
    elif rows:
        cells = (
            [*map(row.get, ("file", "source", "usable", "unusable")), row.get("error", row.get("warning"))]
            for row in rows
        )
        output.print_table(["File", "Source", "Usable entries", "Stale or damaged", "Problem"], cells)
    else:
        typer.echo(f"There are no tuning files. Yours will be in {store.user_folder()}")
    if any("error" in row for row in rows):
        raise typer.Exit(Exit.FAILED)


@app.command()
def show(gpu: Match = "", as_json: AsJson = False) -> None:
    """Show each stored measurement."""
    shown: list[dict[str, Any]] = []
    for path in _matching(gpu, as_json, shipped=True):
        records, reasons = _read(path, as_json).records()
        shown.append(
            {"file": str(path), "entries": [record.to_json() for record in records], "unusable": reasons}
        )
    if as_json:
        output.print_json({"files": shown})
        return
    for file in shown:
        typer.echo(file["file"])
        output.print_table(
            ["Pass", "Layer", "Size", "Triton us", "torch us", "Config"], map(_cells, file["entries"])
        )
        for reason in file["unusable"]:
            typer.echo(f"Not used: {reason}")


@app.command()
def export(
    folder: Annotated[Path, typer.Argument(help="Where to put the copies.")],
    gpu: Match = "",
    as_json: AsJson = False,
) -> None:
    """Copy your usable measurements to a folder: another machine's cache, or a project's.

    A file that is already there keeps its other entries.
    """
    files = {folder / path.name: _read(path, as_json) for path in _matching(gpu, as_json, shipped=False)}
    set_aside = []
    for copy, stored in files.items():
        try:
            if aside := store.save(copy, stored.gpu, stored.records()[0]):
                output.say(store.set_aside_message(copy, aside))
                set_aside.append(str(aside))
            store.remove_lock(copy)
        except store.StoreError as error:
            output.fail(Exit.FAILED, f"{copy} {error}", as_json)
    _report("exported", list(files), as_json, set_aside=set_aside)


@app.command()
def clear(
    gpu: Match = "",
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete your tuning files and stored trials. Shipped files stay, and so does the target of a link."""
    paths = _files(gpu, shipped=False) + _named(gpu, trials.all_files())
    if gpu and not paths:
        _fail_to_find(gpu, as_json)
    if paths and not yes:
        typer.confirm(f"Delete {', '.join(map(str, paths))}?", abort=True, err=True)
    for path in paths:
        try:
            store.delete(path)
        except store.StoreError as error:
            output.fail(Exit.FAILED, f"{path} {error}", as_json)
    _report("deleted", paths, as_json)


def _files(match: str, *, shipped: bool) -> list[Path]:
    paths = store.files_in(store.user_folder()) + (store.files_in(store.SHIPPED_FOLDER) if shipped else [])
    return _named(match, paths)


def _named(match: str, paths: list[Path]) -> list[Path]:
    return [path for path in paths if match.lower().replace(" ", "-") in path.name]


def _matching(match: str, as_json: bool, *, shipped: bool) -> list[Path]:
    paths = _files(match, shipped=shipped)
    if not paths:
        _fail_to_find(match, as_json)
    return paths


def _fail_to_find(match: str, as_json: bool) -> NoReturn:
    which = f"with {match!r} in its name" if match else "yet"
    output.fail(Exit.FAILED, f"there is no tuning file {which} in {store.user_folder()}", as_json)


def _read(path: Path, as_json: bool) -> store.TuningFile:
    try:
        return store.read_existing(path)
    except store.StoreError as error:
        output.fail(Exit.FAILED, f"{path} {error}", as_json)


def _summary(path: Path) -> dict[str, Any]:
    summary = {"file": str(path), "source": "shipped" if path.parent == store.SHIPPED_FOLDER else "user"}
    try:
        stored = store.read_existing(path)
    except store.StoreError as error:
        return {**summary, "error": str(error)}
    records, reasons = stored.records()
    if path.name != (name := store.file_name(stored.gpu)):
        summary["warning"] = f"the GPU that it describes reads only {name!r:.200}"
    gpu = dataclasses.asdict(stored.gpu)
    return {**summary, "gpu": gpu, "usable": len(records), "unusable": len(reasons)}


def _cells(entry: dict[str, Any]) -> list[object]:
    size = f"{entry['batch']} of {'x'.join(map(str, entry['volume']))}"
    layer, config = output.settings_text(entry["layer"]), output.settings_text(entry["config"])
    config = f"{entry['algorithm']}: {config}" if "algorithm" in entry else config
    return [entry["pass"], layer, size, entry["triton_us"], entry["torch_us"], config]


def _report(verb: str, paths: list[Path], as_json: bool, **more: Any) -> None:
    if as_json:
        output.print_json({verb: list(map(str, paths)), **more})
    else:
        typer.echo(f"{verb.capitalize()} {', '.join(map(str, paths)) or 'nothing'}")
