"""Named layers, loaded from a shapes file or from the list that ships with the package."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeAlias

import torch
from typing_extensions import TypeVar

from voxkern._errors import ArgumentError
from voxkern.runtime.device import Gpu
from voxkern.tuning import json_file
from voxkern.tuning.interface import Pass
from voxkern.workloads import rows
from voxkern.workloads.conv import ConvLayer
from voxkern.workloads.interpolate import InterpolationLayer
from voxkern.workloads.norm import NormLayer
from voxkern.workloads.pool import PoolLayer
from voxkern.workloads.simnets import PatchLayer

Layer: TypeAlias = ConvLayer | NormLayer | PatchLayer | PoolLayer | InterpolationLayer
_Layer = TypeVar("_Layer", bound=Layer, default=Layer, covariant=True)

_MAX_BYTES = 4 << 20
_MAX_LAYERS = 20_000  # This many would take days to tune.


@dataclass(frozen=True)
class Workload(Generic[_Layer]):
    name: str
    group: str
    layer: _Layer
    dtype: torch.dtype
    train: bool = True  # whether the backward passes are included
    bias: bool = True

    def passes(self, layout: str, gpu: Gpu) -> Sequence[Pass]:
        bias = self.bias or not isinstance(self.layer, ConvLayer)
        return self.layer.passes(self.dtype, layout, gpu, self.train, bias)

    def named_passes(self, layout: str, gpu: Gpu) -> dict[str, Pass]:
        """Return the passes by name. A repeated name, as for each input part, becomes "input_gradient 2"."""
        named, counts = {}, Counter[str]()
        for pass_ in self.passes(layout, gpu):
            counts[pass_.name] += 1
            named[pass_.name + f" {counts[pass_.name]}" * (counts[pass_.name] > 1)] = pass_
        return named


def built_in() -> list[Workload]:
    listed = json.loads(Path(__file__).with_name("layers.json").read_bytes())
    return [from_row(row) for row in listed]


def select(workloads: list[Workload], names: Iterable[str]) -> list[Workload]:
    """Return the workloads that `names` select. Each name is a workload, a group or "all"."""
    chosen = []
    for name in names:
        matches = [workload for workload in workloads if name in ("all", workload.name, workload.group)]
        if not matches:
            groups = ", ".join(dict.fromkeys(workload.group for workload in workloads))
            known = ", ".join(workload.name for workload in workloads)
            raise ArgumentError(
                f"there is no workload or group {name!r:.60}. Groups: all, {groups}. Workloads: {known}"
            )
        chosen += matches
    return list(dict.fromkeys(chosen))


def from_file(path: Path) -> list[Workload]:
    try:
        listed = json_file.read(path, _MAX_BYTES)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ArgumentError(f"{path} is not a shapes file: {error}") from error
    listed = [listed] if isinstance(listed, dict) else listed
    if not isinstance(listed, list) or not listed:
        raise ArgumentError(f"{path} must hold a list of one or more layers")
    if len(listed) > _MAX_LAYERS:
        raise ArgumentError(f"{path} must hold at most {_MAX_LAYERS:,} layers, but has {len(listed):,}")
    workloads: dict[str, Workload] = {}
    for number, row in enumerate(listed, start=1):
        try:
            workload = from_row(row, f"{path.stem}-{number}")
        except (ArgumentError, TypeError) as error:
            raise ArgumentError(f"{path}, layer {number}: {error}") from error
        if workload.name in workloads:
            raise ArgumentError(f"{path}, layer {number}: the name {workload.name!r} is already taken")
        workloads[workload.name] = workload
    return list(workloads.values())


def from_row(row: Any, default_name: str = "custom") -> Workload:
    row = rows.completed(row)
    name, dtype = str(row["name"] or default_name), rows.DTYPES[row["dtype"]]
    return Workload(name, str(row["group"]), rows.layer_of(row), dtype, row["train"], row.get("bias", False))
