"""From logits to a scan's labels: `interpolate_argmax` beside torch's pair and nnU-Net's resampling."""

import argparse
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import voxkern
from bench.report import table
from voxkern.runtime import memory
from voxkern.runtime.timing import wall_seconds

# Each case has the classes, the logits' size and the scan's. The pair's scores must fit in memory.
_CASES = {
    "cpu": [
        (3, (16, 16, 16), (24, 24, 24)),
        (3, (96, 128, 128), (150, 256, 256)),
        (14, (100, 100, 100), (60, 70, 70)),
        (14, (64, 80, 80), (100, 256, 256)),
        (105, (50, 50, 50), (100, 128, 128)),
    ],
    "cuda": [
        (3, (16, 16, 16), (24, 24, 24)),
        (3, (96, 128, 128), (150, 256, 256)),
        (14, (128, 160, 160), (200, 512, 512)),
        (105, (200, 200, 200), (400, 512, 512)),
        (118, (233, 167, 167), (311, 512, 512)),
    ],
}
_ROUNDS = 3


def with_voxkern(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    return voxkern.interpolate_argmax(logits, size, mode="trilinear", dtype=torch.uint8)


def with_torch(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    labels: Tensor = F.interpolate(logits, size, mode="trilinear").argmax(1)
    return labels


def with_nnunet(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape

    scores = resample_data_or_seg_to_shape(logits[0], size, [1] * 3, [1] * 3, order=1, force_separate_z=None)
    return torch.from_numpy(scores.argmax(0))[None]


def _cell(run: Callable[[], Tensor], expected: Tensor) -> str:
    """The best time, and the share of labels that differ from voxkern's."""
    try:
        differing = int((run() != expected).count_nonzero()) / expected.numel()
    except RuntimeError as error:  # torch's kernels have limits of size, beside that of memory.
        return f"fails: {str(error).splitlines()[0]:.60}"
    seconds = min(wall_seconds(run, expected.device) for _ in range(_ROUNDS))
    return f"{1e3 * seconds:,.2f}" + f" ({differing:.0e} differ)" * bool(differing)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.labels", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="leave the GPU unused")
    device = "cuda" if torch.cuda.is_available() and not parser.parse_args().cpu else "cpu"
    variants: list[tuple[str, Any, torch.memory_format]] = [
        (name + suffix, function, memory_format)
        for name, function in [("voxkern", with_voxkern), ("torch's pair", with_torch)]
        for suffix, memory_format in [
            ("", torch.contiguous_format),
            (", channels-last", torch.channels_last_3d),
        ]
    ]
    if device == "cpu" and importlib.util.find_spec("nnunetv2"):
        variants.append(("nnU-Net", with_nnunet, torch.contiguous_format))
    rows = []
    for classes, size, scan in _CASES[device]:
        logits = torch.randn(1, classes, *size, device=device).half()  # as nnU-Net's predictor gives them
        labels = with_voxkern(logits, scan)
        cells = [
            _cell(functools.partial(function, logits.contiguous(memory_format=memory_format), scan), labels)
            for _, function, memory_format in variants
        ]
        peak = memory.peak_bytes(functools.partial(with_voxkern, logits, scan), logits.device)
        sizes = " to ".join("x".join(map(str, lengths)) for lengths in (size, scan))
        rows.append([str(classes), sizes, *cells, f"{(peak - labels.nbytes) / 2**20:.1f}"])
    names = [f"{name}, ms" for name, _, _ in variants]
    print(table(["Classes", "Size", *names, "voxkern's MiB beside the labels"], rows))


if __name__ == "__main__":
    main()
