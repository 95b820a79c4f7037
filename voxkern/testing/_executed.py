"""What one warp of an sm_90 kernel executes: the cost of its SASS, times the trips of each loop."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from voxkern.testing._machine_code import Listing, Place
from voxkern.testing._trace import Loop

# Clocks for which one instruction keeps a pipe of its scheduler busy. The rest take one.
_PIPES = {
    **dict.fromkeys(
        ["IADD3", "LOP3", "ISETP", "SEL", "FSEL", "FSETP", "FMNMX", "PRMT", "SHF", "LEA", "F2FP"], ("alu", 2)
    ),
    **dict.fromkeys(["MUFU", "F2F", "I2F", "F2I"], ("special", 8)),
    **dict.fromkeys(["DFMA", "DADD", "DMUL"], ("double", 2)),
}
_INCREMENT = re.compile(r"(?:U?IADD3|VIADD) (\w+), (?:U?P\d, )?\1, (-?0x[0-9a-f]+)")
_SPIN = 8  # instructions: a loop that is no longer waits on a barrier


def executed(listing: Listing, loops: Mapping[Place, Loop]) -> defaultdict[str, float]:
    """Sums of the entries of `_costs`."""
    total: defaultdict[str, float] = defaultdict(float)
    for times, body in _bodies(listing, loops):
        for name, cost in _costs(body).items():
            total[name] += times * cost
    total["issue"] = max(total["instructions"], *(total[pipe] for pipe, _ in _PIPES.values()))
    return total


def _bodies(listing: Listing, loops: Mapping[Place, Loop]) -> Iterator[tuple[float, list[str]]]:
    """(times run, instructions), for each loop less its inner ones, and for the code outside loops."""
    code, places, jumps = listing
    last = max(at for at, line in enumerate(code) if line.startswith("EXIT"))  # slow paths lie after it
    ends = {target: at for at, target in jumps.items() if target + _SPIN < at < last}
    left, copies = set(range(last)), defaultdict(list)
    for first, end in sorted(ends.items(), key=lambda span: span[1] - span[0]):
        own = sorted(left.intersection(range(first, end + 1)))
        left.difference_update(own)
        if place := next((places[at] for at in reversed(own) if places[at] in loops), None):
            body, control = [code[at] for at in own], [code[at] for at in own if places[at] == place]
            copies[place].append((loops[place].trips / _unrolling(body, control, loops[place].step), body))
    for found in copies.values():  # of a loop with a remainder, or in a function that is called twice
        yield min(found, key=lambda copy: copy[0] * len(copy[1]))
    yield 1, [code[at] for at in sorted(left)]


def _unrolling(body: list[str], control: list[str], step: int) -> int:
    """The source's trips in one of the machine's, from the least that any of its counters moves by.

    A counter may also have been scaled to an offset, so the body has to look repeated as well.
    """
    moves = [int(found[2], 16) for line in control if (found := _INCREMENT.match(line))]
    move = min((move - 2**32 if move >= 2**31 else move for move in moves), key=abs, default=1)
    times = -move if move < 0 else move // step
    if times < 2 or (move > 0 and times.bit_count() > 1):
        return 1
    opcodes = Counter(line.split()[0] for line in body)
    repeated = [count for name, count in opcodes.items() if name.startswith(("LDG", "STG", "HGMMA", "HMMA"))]
    return 1 if any(count % times for count in [*repeated, max(opcodes.values())]) else times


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
