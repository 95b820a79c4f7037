"""The options of `voxkern bench`, and its tables."""

import contextlib
import enum
import math
import os
import statistics
import sys
from typing import Annotated, Any

import torch
import typer

from voxkern._errors import ArgumentError
from voxkern.cli import output
from voxkern.cli.bench.breakdown import KINDS
from voxkern.cli.bench.model import Task, build, parse_shape, shapes_text
from voxkern.cli.bench.variants import Comparison, Result, Variant, variants_for
from voxkern.cli.output import AsJson, Exit
from voxkern.runtime import device, dispatch

Dtype = enum.StrEnum("Dtype", "float32 float16 bfloat16 float64")
Half = enum.StrEnum("Half", "float16 bfloat16")
_DEFAULT_VARIANTS = Variant.compiled, Variant.patched, Variant.fused, Variant.voxkern


def bench(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODULE:FUNCTION", help="It takes no arguments, and returns a torch.nn.Module."
        ),
    ],
    input: Annotated[
        list[str] | None,
        typer.Option(metavar="INTS", help="A shape, as in 2,1,128,128,128. Repeat it for several inputs."),
    ] = None,
    train: Annotated[bool, typer.Option("--train", help="Time forward and backward, not inference.")] = False,
    dtype: Annotated[Dtype, typer.Option(help="The dtype of the weights and the input.")] = Dtype.float32,
    autocast: Annotated[Half | None, typer.Option(help="Run under autocast to this dtype.")] = None,
    channels_last: Annotated[
        bool, typer.Option("--channels-last", help="Make the weights and the input channels-last.")
    ] = False,
    variant: Annotated[
        list[Variant] | None, typer.Option(help="Run only this beside eager. It may be repeated.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, max=10_000, help="How many turns each variant takes.")] = 7,
    tune: Annotated[bool, typer.Option("--tune", help="First tune the model's layers for this GPU.")] = False,
    cpu: Annotated[bool, typer.Option("--cpu", help="Leave the GPU unused.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time your model in eager torch, compiled torch, patched, fused, and with the voxkern back end.

    Example: `voxkern bench my_package.models:unet --input 2,1,128,128,128 --train --autocast float16`
    """
    if not input:
        output.fail(Exit.BAD_INPUT, "give the input's shape, as in --input 2,1,128,128,128", as_json)
    if train and Variant.fused in (variant or ()):
        output.fail(Exit.BAD_INPUT, "--variant fused is for inference, so it cannot go with --train", as_json)
    gpu = None if cpu else device.current_gpu()
    try:
        task = Task(
            [parse_shape(text) for text in input],
            gpu or torch.device("cpu"),
            getattr(torch, dtype),
            getattr(torch, autocast) if autocast else None,
            train,
            channels_last,
        )
        with contextlib.redirect_stdout(sys.stderr):  # The model may print.
            built = build(model, task)
    except ArgumentError as error:
        output.fail(Exit.BAD_INPUT, str(error), as_json)
    if tune and (cpu or dispatch.current_target() is None):
        output.say("--tune does nothing here, since the kernels have no GPU to run on")
        tune = False

    chosen = [
        kind for kind in variants_for(train) if kind in (Variant.eager, *(variant or _DEFAULT_VARIANTS))
    ]
    comparison = Comparison(task, chosen, tune)
    with contextlib.redirect_stdout(sys.stderr):
        comparison.run(built, rounds)
        comparison.profile(chosen)
    eager = comparison.results[Variant.eager]
    cpu_name = f"{torch.get_num_threads()} of {os.cpu_count()} CPU threads"
    report: dict[str, Any] = {
        "model": model,
        "inputs": task.shapes,
        "train": train,
        "dtype": dtype,
        "autocast": autocast,
        "channels_last": channels_last,
        "tuned": tune,
        "device": device.describe(gpu).name if gpu else cpu_name,
        "torch": torch.__version__,
        "is_random": comparison.is_random,
        "variants": {name: _row(result, eager) for name, result in comparison.results.items()},
    }
    (output.print_json if as_json else _print_tables)(report)
    if any(result.error for result in comparison.results.values()):
        raise typer.Exit(Exit.FAILED)


def _row(result: Result, eager: Result) -> dict[str, Any]:
    seconds = statistics.median(result.seconds) if result.seconds else None
    return {
        "ms": seconds and 1e3 * seconds,
        "rounds_ms": [1e3 * value for value in result.seconds],
        "speed_up": statistics.median(eager.seconds) / seconds if seconds and eager.seconds else None,
        "peak_bytes": result.peak_bytes,
        "first_step_seconds": result.first_step_seconds,
        "differences": {
            name: gap if math.isfinite(gap) else None for name, gap in result.differences.items()
        },
        "convolution_share": result.convolution_share,
        "ms_by_kind": result.ms_by_kind,
        "kernels": result.kernels,
        "error": result.error,
    }


def _print_tables(report: dict[str, Any]) -> None:
    rows = report["variants"]
    precision = report["dtype"] + (f" under {report['autocast']} autocast" if report["autocast"] else "")
    typer.echo(
        f"{report['model']}: {'a training step' if report['train'] else 'inference'} on "
        f"{shapes_text(report['inputs'])}{', channels-last' * report['channels_last']}, in {precision}, "
        f"on {report['device']}, with torch {report['torch']}.\n"
    )
    output.print_table(
        ["Variant", "ms", "Range", "Speed-up", "Peak MiB", "First step, s", "Difference from eager"],
        ([name, *_cells(row)] for name, row in rows.items()),
    )
    ours = Variant.patched, Variant.fused, Variant.voxkern
    shares = {name: rows[name]["convolution_share"] for name in ours if name in rows}
    if listed := [f"{share:.0%} in {name}" for name, share in shares.items() if share is not None]:
        typer.echo(f"Convolutions that ran through voxkern: {', '.join(listed)}.")
    if report["is_random"]:
        typer.echo("The model draws random numbers, as dropout does, and a compiled one draws others.")
    if profiles := {name: row["ms_by_kind"] for name, row in rows.items() if row["ms_by_kind"]}:
        typer.echo()
        kinds = [kind for kind in KINDS if any(kind in times for times in profiles.values())]
        output.print_table(
            ["Where the time goes, ms", *profiles],
            ([kind, *(_text(times.get(kind), "{:,.2f}") for times in profiles.values())] for kind in kinds),
        )
    for name, row in rows.items():
        if row["error"]:
            typer.echo(f"\n{name} FAILED: {row['error']}")


def _cells(row: dict[str, Any]) -> list[str | None]:
    times, peak = row["rounds_ms"], row["peak_bytes"]
    differences = (
        f"{name} {_text(gap, '{:.1e}') or 'not finite'}" for name, gap in row["differences"].items()
    )
    return [
        _text(row["ms"], "{:,.2f}") or "FAILED",
        f"{min(times):,.2f} to {max(times):,.2f}" if times else None,
        _text(row["speed_up"], "{:.2f}x"),
        _text(peak and peak / 2**20, "{:,.1f}"),
        _text(row["first_step_seconds"], "{:.1f}"),
        ", ".join(differences) or None,
    ]


def _text(number: float | None, template: str) -> str | None:
    return None if number is None else template.format(number)
