"""What a compiled kernel needs of a GPU, read from its binary."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel


class UnreadableBinaryError(RuntimeError):
    """A CUDA tool is missing or fails. Triton runs without them, and its Windows build ships none."""


class Resources(NamedTuple):
    registers: int  # This and the spills are per thread.
    spilled_bytes: int  # This is the stack's size, and so an upper bound.
    shared_memory: int


def resources(kernel: "CompiledKernel") -> Resources:
    if "amdgcn" in kernel.asm:
        report, fields = kernel.asm["amdgcn"], (r"\.vgpr_count:", r"\.private_segment_fixed_size:")
    else:
        report, fields = run_on_binary(kernel, "cuobjdump", "-res-usage"), ("REG:", "STACK:")
    registers, spilled_bytes = (int(re.findall(rf"{field}\s*(\d+)", report)[0]) for field in fields)
    return Resources(registers, spilled_bytes, kernel.metadata.shared)


def run_on_binary(kernel: "CompiledKernel", tool: str, *flags: str) -> str:
    """Run one of the CUDA tools that Triton ships on the kernel's cubin, and return its output."""
    import triton

    with tempfile.TemporaryDirectory() as folder:  # On Windows an open temporary file cannot be shared.
        (binary := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        try:
            command = [getattr(triton.knobs.nvidia, tool).path, *flags, binary]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout
        except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
            raise UnreadableBinaryError(f"{tool} cannot read a compiled kernel: {error}") from error
