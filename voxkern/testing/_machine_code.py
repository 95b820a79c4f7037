"""What the compiler made of a kernel for an NVIDIA GPU: ptxas's report and the main loop's instructions."""

import contextlib
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import triton
from triton.compiler import CompiledKernel, make_backend
from triton.runtime.cache import get_cache_manager

from voxkern.runtime.resources import run_on_binary

_MATRIX_OPCODES = ("HGMMA", "HMMA", "DMMA", "UTCHMMA")
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?(.*?)\s*;")
_JUMP = re.compile(r"BRA.*`\((\.L_x_\d+)\)")


class Listing(NamedTuple):
    code: list[str]  # the SASS, without predicates
    jumps: dict[int, int]  # from one index into the code to another


@dataclass(frozen=True)
class PtxasReport:
    registers: int
    spilled_bytes: int
    serialises_wgmma: bool


def ptxas_report(kernel: CompiledKernel) -> PtxasReport:
    log = _kept(kernel, "ptxas.log", _assemble_again)
    (registers,) = re.findall(r"Used (\d+) registers", log)
    (spilled_bytes,) = re.findall(r"(\d+) bytes spill stores", log)
    return PtxasReport(int(registers), int(spilled_bytes), "instructions are serialized" in log)


def _assemble_again(kernel: CompiledKernel) -> str:
    """Triton keeps no log, so its last stage runs again, with its own flags."""
    target = kernel.metadata.target
    with triton.knobs.nvidia.scope(), contextlib.redirect_stdout(io.StringIO()) as printed:
        triton.knobs.nvidia.dump_ptxas_log = True
        make_backend(target).make_cubin(kernel.asm["ptx"], {}, kernel.metadata, target.arch)
    return printed.getvalue()


def _kept(kernel: CompiledKernel, name: str, read: Callable[[CompiledKernel], str]) -> str:
    """A reading takes as long as the compile, so it is kept beside the binary, in Triton's cache."""
    cache = get_cache_manager(kernel.hash)
    return Path(cache.get_file(name) or cache.put(read(kernel), name, binary=False)).read_text()


def listing(kernel: CompiledKernel) -> Listing:
    text = _kept(kernel, "sass.txt", lambda one: run_on_binary(one, "nvdisasm", "-c"))
    code: list[str] = []
    labels = {}
    for line in text.splitlines():
        if match := _INSTRUCTION.match(line):
            code.append(match[1])
        elif label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(code)
    jumps = {at: labels[jump[1]] for at, line in enumerate(code) if (jump := _JUMP.match(line))}
    return Listing(code, jumps)


def instructions(kernel: CompiledKernel) -> list[str]:
    return listing(kernel).code


def main_loop(kernel: CompiledKernel) -> list[str]:
    """The SASS of the innermost loop that uses tensor cores, or nothing if there is none."""
    code, jumps = listing(kernel)
    loops = [code[target : at + 1] for at, target in jumps.items() if target <= at]
    matrix_loops = [loop for loop in loops if any(line.startswith(_MATRIX_OPCODES) for line in loop)]
    return min(matrix_loops, key=len, default=[])


def global_loads(code: list[str]) -> set[tuple[int, bool]]:
    """The kinds of load in `code`: bytes per thread, and whether it is asynchronous."""
    loads = set()
    for name, *modifiers in (line.split()[0].split(".") for line in code):
        if name in ("LDG", "LDGSTS"):
            bits = next(
                (int(found[1]) for part in modifiers if (found := re.fullmatch(r"[US]?(\d+)", part))), 32
            )
            loads.add((bits // 8, name == "LDGSTS"))
    return loads


def loop_cost(loop: list[str]) -> float | None:
    """Instructions per clock of tensor-core work. Only sm_90's is known: HGMMA.64xNxK takes N/2 clocks."""
    clocks = sum(int(found[1]) / 2 for line in loop if (found := re.match(r"HGMMA\.64x(\d+)x", line)))
    return len(loop) / clocks if clocks else None
