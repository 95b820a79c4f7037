"""Breaks down one step's time with torch's profiler."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

# These are matched against an op's name, and the first match counts.
_PATTERNS = {
    "Convolutions": "conv(?!ert)",
    "Norms": "norm",
    "Activations": "relu|elu|silu|sigmoid|tanh|threshold|mish|hardswish",
    "Pooling and resampling": "pool|upsample|interpolate",
    "Products and attention": "mm$|matmul|linear|einsum|attention|softmax",
    "Copies and padding": "::(cat|to|_to_copy|copy_|clone|contiguous|reshape)$|pad",
}
_GENERATED, _OTHER = "Inductor's code", "Other"
_FORWARD_CONVOLUTION = re.compile("conv(?!ert)(?!.*backward)")
KINDS = (*_PATTERNS, _GENERATED, _OTHER)


def by_kernel(events: Iterable[Any], on_gpu: bool) -> list[dict[str, Any]]:
    """Return each kernel's name, total time and launch count, longest first. On a CPU, list ops instead."""
    times_us = defaultdict(list)
    for event in events:
        # An annotation, such as a compiled graph's, spans kernels that are listed themselves.
        if (event.device_type.name != "CPU") == on_gpu and not event.is_user_annotation:
            times_us[event.name].append(event.self_device_time_total if on_gpu else event.self_cpu_time_total)
    kernels = [{"name": name, "ms": sum(us) / 1e3, "launches": len(us)} for name, us in times_us.items()]
    return sorted(kernels, key=lambda kernel: -kernel["ms"])


def milliseconds_by_kind(events: Iterable[Any], on_gpu: bool) -> dict[str, float]:
    totals = dict.fromkeys(KINDS, 0.0)
    for event in events:
        if event.device_type.name == "CPU":  # A kernel is listed again, under the op that launched it.
            own_us = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            totals[_kind(event)] += own_us / 1e3
    return {kind: total for kind, total in totals.items() if total > 0}


def convolution_share(events: Iterable[Any]) -> float | None:
    """Return the share of the forward convolutions that voxkern's ops ran, or None if there are none."""
    are_ours = [
        event.name.startswith("voxkern::")
        for event in events
        if event.device_type.name == "CPU"
        and _FORWARD_CONVOLUTION.search(event.name)
        and _outermost_op(event) is event
    ]
    return sum(are_ours) / len(are_ours) if are_ours else None


def _ancestors(event: Any) -> Iterator[Any]:
    while event is not None:
        yield event
        event = event.cpu_parent


def _outermost_op(event: Any) -> Any:
    ops = [ancestor for ancestor in _ancestors(event) if re.match(r"\w+::\w+$", ancestor.name)]
    return ops[-1] if ops else None


def _kind(event: Any) -> str:
    """Classify an event by its outermost op, so that a convolution is charged for its own copies."""
    op = _outermost_op(event)
    if op is None or op.name.startswith("inductor::"):
        return _GENERATED if any("Compiled" in ancestor.name for ancestor in _ancestors(event)) else _OTHER
    return next((kind for kind, pattern in _PATTERNS.items() if re.search(pattern, op.name)), _OTHER)
