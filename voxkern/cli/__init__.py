"""The `voxkern` command. Its flags are public; this package is not."""

import io
import sys

import typer

from voxkern._errors import ArgumentError
from voxkern.cli import check, configs, info, inspect, output, tune
from voxkern.cli.bench.command import bench
from voxkern.cli.run.command import run
from voxkern.runtime import dispatch

app = typer.Typer(
    help="Run a program or time a model with voxkern, and tune, check and inspect its Triton kernels.",
    epilog="Exit codes: 0 done, 1 something failed, 2 bad input, 3 no GPU or no Triton, 4 out of time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(bench)
app.command()(tune.tune)
app.command()(check.check)
app.command()(inspect.inspect)
app.add_typer(configs.app, name="configs")
app.command()(info.info)


@app.callback()
def _check_environment() -> None:
    try:
        dispatch.current_choice()
    except ArgumentError as error:
        output.fail(output.Exit.BAD_INPUT, str(error), as_json=False)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A layer's name may be outside its encoding.
    app(prog_name="voxkern")
