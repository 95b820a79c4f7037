"""`voxkern tune`."""

import time
from typing import Annotated, Any

import torch
import typer

from voxkern.cli import output, selection
from voxkern.cli.output import AsJson, Exit
from voxkern.cli.selection import Layout, LayoutOption, Names, Shapes, shape_flag
from voxkern.runtime import device, dispatch
from voxkern.runtime.device import Target
from voxkern.runtime.failures import BuildError
from voxkern.runtime.settings import tf32_allowed
from voxkern.tuning import lookup, store, tables
from voxkern.tuning.interface import Pass
from voxkern.tuning.search import TuningError


def tune(
    names: Names = None,
    shapes: Shapes = None,
    layout: LayoutOption = Layout.both,
    budget: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Start no new pass after this long.")
    ] = None,
    retune: Annotated[bool, typer.Option("--retune", help="Measure again what is already stored.")] = False,
    tf32: Annotated[bool, typer.Option(help="Whether float32 convolutions will run with TF32.")] = True,
    matmul_tf32: Annotated[bool, typer.Option(help="Whether MEX and similarity will run with TF32.")] = False,
    input: Annotated[str | None, shape_flag("--input", "N,C,D,H,W, as in 2,32,64,64,64.")] = None,
    out_channels: Annotated[str | None, shape_flag("--out-channels", "The number of filters.", "INT")] = None,
    kernel: Annotated[str | None, shape_flag("--kernel", "One size or three, as in 1,3,3.")] = None,
    stride: Annotated[str | None, shape_flag("--stride", "1 by default.")] = None,
    padding: Annotated[str | None, shape_flag("--padding", "Or same, valid or full. 0 by default.")] = None,
    dilation: Annotated[str | None, shape_flag("--dilation", "1 by default.")] = None,
    groups: Annotated[str | None, shape_flag("--groups", "1 by default.", "INT")] = None,
    padding_mode: Annotated[str | None, shape_flag("--padding-mode", "zeros by default.", "NAME")] = None,
    dtype: Annotated[str | None, shape_flag("--dtype", "float16 by default.", "NAME")] = None,
    no_bias: Annotated[bool, shape_flag("--no-bias", "The layer has no bias.", "")] = False,
    forward_only: Annotated[bool, shape_flag("--forward-only", "Leave out the gradients.", "")] = False,
    as_json: AsJson = False,
) -> None:
    """Measure the fastest config for each pass on this GPU, and store it.

    Each result is saved at once, and the same command resumes where it stopped.

    Examples: `voxkern tune narrow --budget 300`, or
    `voxkern tune --input 2,32,64,64,64 --out-channels 64 --kernel 3 --padding 1`
    """
    deadline = time.monotonic() + (float("inf") if budget is None else budget)
    flags = {
        "input": input,
        "out_channels": out_channels,
        "kernel": kernel,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "padding_mode": padding_mode,
        "dtype": dtype,
        "bias": False if no_bias else None,
        "train": False if forward_only else None,
    }
    workloads = selection.chosen(names, shapes, as_json, flags)
    if not workloads:
        output.fail(
            Exit.BAD_INPUT, "say what to tune: a group such as narrow or all, --shapes, or --input", as_json
        )
    target = _timed_target(as_json)
    table = tables.user_table(target.gpu)
    path = table.path
    with tf32_allowed(tf32, matmul_tf32):
        todo = selection.titled_passes(workloads, layout, target.gpu)
        rows = []
        try:
            store.check_writable(path)
            for title, pass_ in output.with_progress(todo, lambda item: item[0]):
                rows.append({"name": title, **_tune_one(pass_, target, retune, deadline)})
        except store.StoreError as error:
            output.fail(Exit.FAILED, f"{path} {error}. VOXKERN_CACHE_DIR can name another folder", as_json)

    statuses = [row["status"] for row in rows]
    if as_json:
        output.print_json({"file": str(path), "passes": rows, "set_aside": list(map(str, table.set_aside))})
    else:
        output.print_table(["Pass", "Status", "Triton us", "torch us", "Config"], map(_cells, rows))
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
        typer.echo(f"{counts}. File: {path}")
    if "failed" in statuses or "left" in statuses:
        raise typer.Exit(Exit.FAILED if "failed" in statuses else Exit.OUT_OF_TIME)


def _timed_target(as_json: bool) -> Target:
    target = dispatch.current_target()
    if target is None or target.time_us is None:
        gpu = device.current_gpu()
        reason = device.why_no_kernels(gpu) if gpu else None
        output.fail(Exit.UNAVAILABLE, f"cannot tune: {reason or 'there is no GPU'}", as_json)
    return target


def _tune_one(pass_: Pass, target: Target, retune: bool, deadline: float) -> dict[str, Any]:
    if not retune and (record := lookup.tuned_record(pass_.key, target.gpu, any_batch=False)):
        return {"status": "stored", "record": record.to_json()}
    if time.monotonic() >= deadline:
        return {"status": "left"}
    try:
        return {"status": "tuned", "record": lookup.tune(pass_, target).to_json()}
    except (TuningError, BuildError, torch.OutOfMemoryError) as error:
        return {"status": "failed", "error": str(error)}


def _cells(row: dict[str, Any]) -> list[object]:
    record = row.get("record", {})
    config = output.settings_text(record["config"]) if record else row.get("error")
    return [row["name"], row["status"], record.get("triton_us"), record.get("torch_us"), config]
