"""What one warp of an sm_90 kernel executes: the cost of its SASS, times the trips of each loop."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from voxkern.testing._machine_code import Listing, Place

# Clocks for which one instruction keeps a pipe of its scheduler busy. The rest take one.
_PIPES = {
    **dict.fromkeys(
        ["IADD3", "LOP3", "ISETP", "SEL", "FSEL", "FSETP", "FMNMX", "PRMT", "SHF", "LEA", "F2FP"], ("alu", 2)
    ),
    **dict.fromkeys(["MUFU", "F2F", "I2F", "F2I"], ("special", 8)),
    **dict.fromkeys(["DFMA", "DADD", "DMUL"], ("double", 2)),
}
_SPIN = 8  # instructions: a loop that is no longer waits on a barrier


def executed(listing: Listing, trips: Mapping[Place, float]) -> defaultdict[str, float]:
    """Sums of the entries of `_costs`."""
    total: defaultdict[str, float] = defaultdict(float)
    for times, body in _bodies(listing, trips):
        for name, cost in _costs(body).items():
            total[name] += times * cost
    total["issue"] = max(total["instructions"], *(total[pipe] for pipe, _ in _PIPES.values()))
    return total


def _bodies(listing: Listing, trips: Mapping[Place, float]) -> Iterator[tuple[float, list[str]]]:
    """(times run, instructions), for each loop less its inner ones, and for the code outside loops."""
    code, places, jumps = listing
    last = max(at for at, line in enumerate(code) if line.startswith("EXIT"))  # slow paths lie after it
    ends = {target: at for at, target in jumps.items() if target + _SPIN < at < last}
    left, copies = set(range(last)), defaultdict(list)
    for first, end in sorted(ends.items(), key=lambda span: span[1] - span[0]):
        own = sorted(left.intersection(range(first, end + 1)))
        left.difference_update(own)
        if loop := next((places[at] for at in reversed(own) if places[at] in trips), None):
            copies[loop].append([code[at] for at in own])
    for loop, bodies in copies.items():
        yield trips[loop], min(bodies, key=len)  # of a loop that was unrolled or inlined twice
    yield 1, [code[at] for at in sorted(left)]


def _costs(body: list[str]) -> dict[str, float]:
    """Clocks of the SM's `tensor` cores and of each pipe, bytes of `shared` memory, and counts."""
    costs: dict[str, float] = defaultdict(float, instructions=len(body))
    for line in body:
        name, *modifiers = line.split()[0].split(".")
        if name in ("HGMMA", "QGMMA"):  # 64xNxK takes N / 2 clocks, and each of four warps has a quarter
            _, n, k = map(int, modifiers[0].split("x"))
            is_a_shared = bool(re.match(r"\S+ R\d+, gdesc", line))
            costs["tensor"] += n / 8
            costs["flops"] += 32 * n * k
            costs["shared"] += 8 * (64 * is_a_shared + n)
        elif name == "HMMA":  # 16x8xK
            flops = 256 * int(modifiers[0][3:])
            costs["tensor"] += flops / (2048 if "TF32" in modifiers else 4096)
            costs["flops"] += flops
        elif name in ("LDSM", "STSM"):
            costs["shared"] += 128 * {"4": 4, "2": 2}.get(modifiers[-1], 1)
        elif name in ("LDS", "STS", "SHFL", "LDL", "STL") and line != "LDS RZ, [RZ]":  # that one never runs
            costs["shared"] += 128 * (4 if "128" in modifiers else 2 if "64" in modifiers else 1)
        elif name in _PIPES:
            pipe, clocks = _PIPES[name]
            costs[pipe] += clocks
        costs["loads_past_l1"] += "BYPASS" in modifiers or name == "UTMALDG"
        costs["drains"] += line.startswith("WARPGROUP.DEPBAR.LE gsb0, 0x0")
    if costs["drains"] or not costs["tensor"]:
        costs["exposed"] = len(body)  # issued with no wgmma in flight
    return costs
