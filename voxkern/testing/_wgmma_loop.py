"""How well an sm_90 main loop keeps the tensor cores fed, read from its SASS.

A loop is read as straight-line code in steady state, so an iteration starts with what the last one left.
"""

import itertools
import re
from typing import NamedTuple

_WGMMA = re.compile(r"[A-Z]GMMA\.")
_DRAIN = "WARPGROUP.DEPBAR.LE gsb0, 0x0"  # wgmma.wait_group 0
_GLOBAL_LOAD = re.compile(r"LDG(STS)?\b")
_COPY, _COMMIT_COPIES = "LDGSTS", "LDGDEPBAR"  # cp.async and cp.async.commit_group
_WAIT_FOR_COPIES = re.compile(r"DEPBAR\.LE SB0, (\w+)")  # cp.async.wait_group
_MAX_PENDING_GROUPS = 64  # A wait's count has six bits.


class WgmmaLoop(NamedTuple):
    """Instruction counts for one iteration of the loop."""

    wgmma: int
    drains: int  # waits for every wgmma in flight
    loads: int  # from global memory, asynchronous or not
    loads_during_wgmma: int  # Issued while a wgmma may still be in flight.
    # The fewest wgmma issued between an asynchronous copy and the wait for it, or None with no such copy.
    # At 0, only the wgmma that were already in flight can hide the copy's latency.
    wgmma_during_copy: int | None


def read_wgmma_loop(loop: list[str]) -> WgmmaLoop | None:
    """Count what one iteration of the loop does. Return None if it has no wgmma."""
    wgmma = sum(bool(_WGMMA.match(line)) for line in loop)
    if not wgmma:
        return None
    in_flight = False
    for _ in range(2):  # The first iteration only finds what is in flight as the second begins.
        drains = loads = loads_during_wgmma = 0
        for line in loop:
            if _WGMMA.match(line):
                in_flight = True
            elif line == _DRAIN:
                drains += in_flight
                in_flight = False
            elif _GLOBAL_LOAD.match(line):
                loads += 1
                loads_during_wgmma += in_flight
    hidden_by = (_wgmma_until_wait(loop, i) for i, line in enumerate(loop) if line.startswith(_COPY))
    fewest = min((count for count in hidden_by if count is not None), default=None)
    return WgmmaLoop(wgmma, drains, loads, loads_during_wgmma, fewest)


def _wgmma_until_wait(loop: list[str], copy_at: int) -> int | None:
    """Count the wgmma from a copy to the wait that covers it. Return None if the loop never waits for it."""
    wgmma = groups = 0  # `groups` counts the copy's own commit group and the later ones
    for line in itertools.chain(loop[copy_at:], *[loop] * (_MAX_PENDING_GROUPS + 1)):
        if (wait := _WAIT_FOR_COPIES.match(line)) and groups > int(wait[1], 16):
            return wgmma
        wgmma += bool(_WGMMA.match(line))
        groups += line == _COMMIT_COPIES
    return None
