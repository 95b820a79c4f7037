"""Runs a program so that its caller sees the signals and the exit status that it would have seen alone."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

_RELAYED = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM"
_PR_SET_PDEATHSIG = 1
_WITNESS_SECONDS = 0.2


def start(command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Start the program in our process group, with our terminal and every file that we inherited."""
    before = _die_with_parent if sys.platform == "linux" else None
    return subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=before)


def _die_with_parent() -> None:
    """SIGKILL cannot be relayed, and an orphan would keep its GPU."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def wait_relaying_signals(program: subprocess.Popen[bytes]) -> int:
    """Return the program's status. Until then, pass on each signal that reaches us but not the program.

    Ctrl-C, like a scheduler's signal, goes to the whole process group, and passing it on would deliver it
    twice. A handler cannot tell to whom a signal was sent, so we see whether it also killed an idle process.
    """
    witness = _start_witness()

    def relay(number: int, _: object) -> None:
        nonlocal witness
        with contextlib.suppress(subprocess.TimeoutExpired):
            witness.wait(_WITNESS_SECONDS)
        if went_to_group := witness.returncode is not None:
            witness = _start_witness()
        with contextlib.suppress(ProcessLookupError):  # The program may have ended meanwhile.
            if not went_to_group:
                program.send_signal(number)
            elif hasattr(os, "getpgid") and (group := os.getpgid(program.pid)) != os.getpgrp():
                os.killpg(group, number)  # It has left our group, as `timeout` does.

    for number in (getattr(signal, name) for name in _RELAYED if hasattr(signal, name)):
        if signal.getsignal(number) != signal.SIG_IGN:  # `nohup` has us ignore SIGHUP.
            signal.signal(number, relay)
    status = program.wait()
    witness.communicate()
    return status


def _start_witness() -> subprocess.Popen[bytes]:
    """Start a process that only waits for the end of its input, and so cannot outlive us."""
    command = [sys.executable, "-I", "-S", "-c", "open(0).read()"]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def exit_with(status: int) -> NoReturn:
    """End as the program did. A shell's loop stops at Ctrl-C only if its command died by that signal."""
    if status < 0:
        import resource  # Windows has neither this module nor negative statuses.

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core file would replace the program's.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        status = 128 - status  # A container's first process survives its own signals.
    sys.exit(status)
