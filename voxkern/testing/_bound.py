"""An estimate of the least time that launches take on an H100 SXM. It needs no GPU.

Each count of a launch is divided by a rate. The launch takes at least as long as its slowest resource, and a
pass the sum of its launches. docs/benchmarks.md lists what is assumed, and what is left out.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from voxkern.runtime.config import Config
from voxkern.runtime.resources import Resources, resources
from voxkern.testing import _GPUS, _compiler, _interpreter
from voxkern.testing._executed import executed
from voxkern.testing._launches import redirected
from voxkern.testing._machine_code import listing, ptxas_report
from voxkern.testing._trace import trace
from voxkern.tuning.interface import Pass, Work

H100 = _GPUS["sm_90"]
CLOCKS_PER_US = 1830  # at which 132 SMs make the data sheet's 989 TFLOP/s
FLOPS_PER_CLOCK = {"half": 4096, "tf32": 2048, "tf32x3": 2048 / 3, "fma": 256}  # of an SM
SHARED_BYTES_PER_CLOCK = 128  # assumed to serve fills, L1 and wgmma's operands together
DRAM_BYTES_PER_US = 3.35e6  # the data sheet's
# NVIDIA gives no rate for L2. These are assumed, for lines that many SMs read and for lines that one does.
L2_BYTES_PER_US, SLOW_L2_BYTES_PER_US = 9.9e6, 5.5e6
_STAYS_IN_L2 = 25e6  # bytes: half of it, since each partition caches for its own SMs
_DRAIN_CLOCKS = 64  # assumed to be lost in waiting for every wgmma in flight
_SCHEDULERS = 4  # of an SM
_SAMPLES = 3  # programs of a launch that are traced


@dataclass(frozen=True)
class LaunchBound:
    kernel: CompiledKernel
    programs: int
    resident: int  # programs on an SM at once
    resource_us: dict[str, float]
    cautious_us: float  # with the slow L2, and the waits that no other program hides
    dot_flops: float  # that the source asks for, with tile padding
    executed_flops: float  # by the SASS's tensor-core instructions

    @property
    def bound_us(self) -> float:
        return max(self.resource_us.values())

    @property
    def binding(self) -> str:
        return max(self.resource_us, key=self.resource_us.__getitem__)

    @property
    def is_miscounted(self) -> bool:
        """Whether the trips of a loop were not matched to its machine code."""
        return self.executed_flops > 0 and not math.isclose(self.executed_flops, self.dot_flops, rel_tol=0.03)

    def __str__(self) -> str:
        times = ", ".join(f"{name} {us:.0f}" for name, us in self.resource_us.items())
        report, shared = ptxas_report(self.kernel), self.kernel.metadata.shared
        text = (
            f"{self.kernel.name} x{self.programs}: {times} us; {report.registers} registers, "
            f"{report.spilled_bytes} B spilled, {shared // 1024} KiB, {self.resident} an SM"
        )
        if self.is_miscounted:
            text += f", MISCOUNTED: {self.executed_flops:.3g} FLOPs for {self.dot_flops:.3g}"
        return text + ", SERIALISED" * report.serialises_wgmma


@dataclass(frozen=True)
class Estimate:
    ideal_us: float  # the useful FLOPs at the peak, or each tensor moved once, whichever is longer
    launches: tuple[LaunchBound, ...]

    @property
    def bound_us(self) -> float:
        return sum(launch.bound_us for launch in self.launches)

    @property
    def cautious_us(self) -> float:
        """Not a bound. It shows whether the bound leans on the kindest assumptions."""
        return sum(launch.cautious_us for launch in self.launches)

    @property
    def ratio(self) -> float:
        return self.bound_us / self.ideal_us

    @property
    def binding(self) -> str | None:
        """The resource that sets most of the bound."""
        shares: dict[str, float] = defaultdict(float)
        for launch in self.launches:
            shares[launch.binding] += launch.bound_us
        return max(shares, key=shares.__getitem__, default=None)

    def __str__(self) -> str:
        summary = (
            f"ideal {self.ideal_us:.0f} us, bound {self.bound_us:.0f} us ({self.binding}), "
            f"ratio {self.ratio:.2f}, cautious {self.cautious_us / self.ideal_us:.2f}"
        )
        return "\n    ".join([summary, *map(str, self.launches)])


def estimate_pass(
    one: Pass, config: Config | None = None, samples: int = _SAMPLES, shared: dict[str, Any] | None = None
) -> Estimate:
    """Repacking included, unless an earlier pass left it in `shared`. With no config, the default."""
    chosen = config or one.default_config(H100)
    return estimate(lambda: one.run(chosen, one.new_operands("meta"), shared), one.useful_work(), samples)


def estimate(run: Callable[[], object], work: Work, samples: int = _SAMPLES) -> Estimate:
    """Of the kernels that `run` launches. None is executed, so its tensors may be on the meta device."""
    launches = []

    def note(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        sizes = _interpreter.grid_sizes(grid, _interpreter.named_arguments(kernel, args, kwargs))
        if math.prod(sizes):
            launches.append((kernel, args, kwargs, sizes))

    with redirected(note):
        run()
    flops_per_us = H100.sm_count * CLOCKS_PER_US * FLOPS_PER_CLOCK[work.unit]
    ideal_us = max(work.flops / flops_per_us, work.bytes / DRAM_BYTES_PER_US)
    return Estimate(ideal_us, tuple(_bound(*launch, samples) for launch in launches))


def _bound(
    kernel: JITFunction, args: Sequence[Any], kwargs: dict[str, Any], grid: Sequence[int], samples: int
) -> LaunchBound:
    with _compiler.compiling(H100):
        compiled = kernel.warmup(*args, grid=grid, **kwargs)
    programs, warps = math.prod(grid), compiled.metadata.num_warps
    program = trace(kernel, args, kwargs, grid, samples)
    warp = executed(listing(compiled), program.loops)

    turns = math.ceil(programs / H100.sm_count)  # programs of the busiest SM
    us_per_clock = turns / CLOCKS_PER_US
    l2_bytes = programs * (
        program.stored + (program.loaded if warp["loads_past_l1"] else program.loaded_once)
    )
    dram_bytes = sum(
        min(storage.nbytes(), programs * touched)
        for storage, touched in program.touched.items()
        if storage.nbytes() > _STAYS_IN_L2
    )
    resource_us = {
        "tensor": us_per_clock * warps * warp["tensor"],
        "issue": us_per_clock * warps * warp["issue"] / _SCHEDULERS,
        "shared": us_per_clock * (warps * warp["shared"] + program.through_l1) / SHARED_BYTES_PER_CLOCK,
        "L2": l2_bytes / L2_BYTES_PER_US,
        "DRAM": dram_bytes / DRAM_BYTES_PER_US,
    }
    # Only an SM's other programs hide what a program does while it has no wgmma in flight.
    resident = _resident(resources(compiled), warps)
    waits = warps * warp["exposed"] / _SCHEDULERS + _DRAIN_CLOCKS * warp["drains"] / max(warps // 4, 1)
    unhidden_us = (resource_us["tensor"] + us_per_clock * waits) / min(resident, turns)
    cautious_us = max(*resource_us.values(), l2_bytes / SLOW_L2_BYTES_PER_US, unhidden_us)
    flops = programs * program.dot_flops, programs * warps * warp["flops"]
    return LaunchBound(compiled, programs, resident, resource_us, cautious_us, *flops)


def _resident(needs: Resources, warps: int) -> int:
    """A scheduler has 16 warps and 16,384 registers. A program takes an extra KiB of shared memory."""
    warps_a_scheduler = min(16, 16384 // (32 * 8 * math.ceil(needs.registers / 8)))
    by_shared_memory = (H100.shared_memory + 1024) // (needs.shared_memory + 1024)
    return max(1, min(_SCHEDULERS * warps_a_scheduler // warps, by_shared_memory))
