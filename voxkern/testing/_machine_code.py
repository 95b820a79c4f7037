"""Reads a kernel compiled for an NVIDIA GPU: ptxas's report, and the main loop's instructions."""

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
    jumps: dict[int, int]  # a branch's index in `code` -> its target's index


@dataclass(frozen=True)
class PtxasReport:
    registers: int
    spilled_bytes: int
    serialises_wgmma: bool


def ptxas_report(kernel: CompiledKernel) -> PtxasReport:
    log = _cached(kernel, "ptxas.log", _assemble_again)
    (registers,) = re.findall(r"Used (\d+) registers", log)
    (spilled_bytes,) = re.findall(r"(\d+) bytes spill stores", log)
    return PtxasReport(int(registers), int(spilled_bytes), "instructions are serialized" in log)


def _assemble_again(kernel: CompiledKernel) -> str:
    """Return ptxas's log. Triton keeps none, so this reruns its last stage with the same flags."""
    target = kernel.metadata.target
    with triton.knobs.nvidia.scope(), contextlib.redirect_stdout(io.StringIO()) as printed:
        triton.knobs.nvidia.dump_ptxas_log = True
        make_backend(target).make_cubin(kernel.asm["ptx"], {}, kernel.metadata, target.arch)
    return printed.getvalue()


def _cached(kernel: CompiledKernel, name: str, read: Callable[[CompiledKernel], str]) -> str:
    """Return `read(kernel)`, cached beside the binary, since it takes as long as the compilation."""
    cache = get_cache_manager(kernel.hash)
    return Path(cache.get_file(name) or cache.put(read(kernel), name, binary=False)).read_text()


def listing(kernel: CompiledKernel) -> Listing:
    text = _cached(kernel, "sass.txt", lambda binary: run_on_binary(binary, "nvdisasm", "-c"))
    code: list[str] = []
    labels = {}
    for line in text.splitlines():
        if match := _INSTRUCTION.match(line):
            code.append(match[1])
        elif label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(code)
    jumps = {i: labels[jump[1]] for i, line in enumerate(code) if (jump := _JUMP.match(line))}
    return Listing(code, jumps)


def instructions(kernel: CompiledKernel) -> list[str]:
    return listing(kernel).code


def main_loop(kernel: CompiledKernel) -> list[str]:
    """Return the SASS of the innermost loop that uses tensor cores, or [] if there is none."""
    code, jumps = listing(kernel)
    loops = [code[target : i + 1] for i, target in jumps.items() if target <= i]
    matrix_loops = [loop for loop in loops if any(line.startswith(_MATRIX_OPCODES) for line in loop)]
    return min(matrix_loops, key=len, default=[])


def global_loads(code: list[str]) -> set[tuple[int, bool]]:
    """Return the kinds of global load in `code`, as (bytes per thread, whether it is asynchronous)."""
    loads = set()
    for name, *modifiers in (line.split()[0].split(".") for line in code):
        if name in ("LDG", "LDGSTS"):
            widths = (int(match[1]) for part in modifiers if (match := re.fullmatch(r"[US]?(\d+)", part)))
            bits = next(widths, 32)
            loads.add((bits // 8, name == "LDGSTS"))
    return loads


def loop_cost(loop: list[str]) -> float | None:
    """Return instructions per tensor-core clock, on sm_90 only, where HGMMA.64xNxK takes N/2 clocks."""
    clocks = sum(int(found[1]) / 2 for line in loop if (found := re.match(r"HGMMA\.64x(\d+)x", line)))
    return len(loop) / clocks if clocks else None
