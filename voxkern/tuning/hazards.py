"""Finds machine code that races with an asynchronous wgmma for its registers.

PTX leaves it undefined to touch a wgmma's accumulator, or a left operand that it takes from registers, before
a wait that covers it. No scoreboard guards those registers, and ptxas gives no warning. Either Triton or
ptxas can be at fault, so this reads the SASS.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from voxkern.runtime.resources import run_on_binary

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?(.*?)\s*;")
_WGMMA = re.compile(r"[A-Z]GMMA\.64x(\d+)x\S+ R(\d+), (?:R(\d+))?")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)")
_BRANCH = re.compile(r"BRA\S* (.+, )?(0x\w+)")
# A wide operand is aligned, as a wgmma's are, so its first register shows whether the two overlap.
_WRITTEN = re.compile(r"\S+ (?:P\w+, )?R(\d+)")
_MENTIONED = re.compile(r"\bR(\d+)")


def wgmma_hazards(kernel: "CompiledKernel") -> list[str]:
    """Return the instructions that overwrite the left operand, or touch the accumulator, of a live wgmma."""
    if "wgmma" not in kernel.asm.get("ptx", ""):
        return []
    return hazards_in(run_on_binary(kernel, "cuobjdump", "-sass"))


def hazards_in(sass: str) -> list[str]:
    lines = _INSTRUCTION.findall(sass)
    code = [text for _, _, text in lines]
    index_of = {int(address, 16): index for index, (address, _, _) in enumerate(lines)}

    def successors(index: int) -> Iterator[int]:
        _, predicate, text = lines[index]
        if branch := _BRANCH.fullmatch(text):
            yield index_of[int(branch[2], 16)]
        always_leaves = not predicate and (text == "EXIT" or (branch and not branch[1]))
        if not always_leaves and index + 1 < len(lines):
            yield index + 1

    hazards = set()
    for start, text in enumerate(code):
        if not (wgmma := _WGMMA.match(text)):
            continue
        columns, first = int(wgmma[1]), int(wgmma[2])
        accumulator = range(first, first + columns // (2 if ".F32" in text else 4))
        left = range(int(wgmma[3]), int(wgmma[3]) + 4) if wgmma[3] else range(0)
        # Follow every path until a wait covers this wgmma. `commits` counts its own group and the later ones.
        pending, min_commits = [(start, 0)], dict[int, int]()
        while pending:
            index, commits = pending.pop()
            if min_commits.get(index, commits + 1) <= commits:
                continue
            min_commits[index], text = commits, code[index]
            if wait := _WAIT.match(text):
                if commits > int(wait[1], 16):
                    continue
            elif "GMMA" in text:
                commits += "gsb0" in text
            elif any(int(register) in accumulator for register in _MENTIONED.findall(text)) or (
                (written := _WRITTEN.match(text)) and int(written[1]) in left
            ):
                hazards.add(index)
            pending += [(following, commits) for following in successors(index)]
    return [code[index] for index in sorted(hazards)]
