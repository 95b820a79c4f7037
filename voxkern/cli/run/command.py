"""The arguments and the environment of `voxkern run`."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from voxkern.cli import output
from voxkern.cli.run import process, summary
from voxkern.runtime import journal

_STARTUP_FOLDER = Path(__file__).with_name("startup")


def run(
    command: Annotated[list[str], typer.Argument(help="The program and its arguments, after --.")],
) -> None:
    """Run a Python program, unedited, with voxkern as the default back end of torch.compile.

    For example: `voxkern run -- nnUNetv2_train 1 3d_fullres 0`. The exit code is the program's.
    """
    with tempfile.TemporaryDirectory(prefix="voxkern-run-", ignore_cleanup_errors=True) as folder:
        journal_path = Path(folder, "journal")
        try:
            program = process.start(command, _environment(journal_path))
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError)
            reason = "command not found" if is_missing else error.strerror
            hint = ". Put python before a script's name" * command[0].endswith(".py")
            output.say(f"cannot run {command[0]!r}: {reason}{hint}")
            raise typer.Exit(127 if is_missing else 126) from None  # These are a shell's codes.
        status = process.wait_relaying_signals(program)
        entries = journal.read(journal_path)
    with contextlib.suppress(OSError):  # A terminal that has hung up must not change the status.
        output.say(summary.summarise(entries, has_failed=status != 0))
    process.exit_with(status)


def _environment(journal_path: Path) -> dict[str, str]:
    # An empty entry would put the current folder on the path.
    python_path = filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")])
    return {
        "nnUNet_compile": "true",  # Without it, nnU-Net's prediction stays eager.
        **os.environ,
        "PYTHONPATH": os.pathsep.join(python_path),
        journal.VARIABLE: os.pathsep.join([*journal.paths(), str(journal_path)]),
    }
