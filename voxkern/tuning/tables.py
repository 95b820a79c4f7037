"""Tuning files in memory. Each is read once, and whatever is wrong with it gives one warning."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from voxkern.runtime.device import Gpu
from voxkern.runtime.plan_cache import forget_plans
from voxkern.tuning import store
from voxkern.tuning.records import Key, Record


class Table:
    def __init__(self, path: Path, *, shipped: bool) -> None:
        self.path = path
        self.gpu: Gpu | None = None
        self.set_aside: list[Path] = []  # Saving has renamed these damaged files.
        self._layers: dict[Any, dict[Key, Record]] = {}
        self._has_warned = False
        try:
            stored = store.read(path)
        except store.StoreError as error:
            self.warn(f"{error}, so it is not used")
            return
        if stored is None:
            return
        self.gpu = stored.gpu
        records, reasons = stored.records()
        for record in records:
            self._layers.setdefault(record.key.plain_layer, {})[record.key] = record
        if reasons:
            self.warn(f"has {len(reasons)} stale or damaged entries, which are not used ({reasons[0]})")
        # A shipped file cannot match every Triton, and its user can do nothing about that.
        elif not shipped and (old := [record for record in records if not record.is_from_this_triton]):
            self.warn(
                f"has stale entries, from Triton {old[0].triton_version}; they are used until you tune again"
            )
        elif not shipped and (
            lost := [record for record in records if record.revision and record.torch_is_faster]
        ):
            self.warn(
                f"has {len(lost)} stale entries in which torch beat earlier kernels; "
                "they are used until you tune again"
            )

    def nearest(
        self, key: Key, *, any_fusion: bool = False, is_usable: Callable[[Record], bool] = bool
    ) -> Record | None:
        """Return the layer's entry at the nearest size, if any is near, with the most similar fusions."""
        near = [
            record
            for record in self._layers.get(key.plain_layer, {}).values()
            if key.is_near(record.key) and (any_fusion or record.key.layer == key.layer) and is_usable(record)
        ]
        return min(
            near,
            key=lambda record: (key.distance(record.key), len({*record.key.layer} ^ {*key.layer})),
            default=None,
        )

    def remember(self, record: Record) -> None:
        # The dict is replaced and not changed, since other threads may be searching it.
        layer = record.key.plain_layer
        self._layers[layer] = {**self._layers.get(layer, {}), record.key: record}
        forget_plans()

    def save(self, gpu: Gpu, record: Record) -> None:
        if aside := store.save(self.path, gpu, [record]):
            self.set_aside.append(aside)
            # `warn` has already spent its one warning on finding the damage.
            warnings.warn(f"voxkern: {store.set_aside_message(self.path, aside)}", stacklevel=2)

    def forget(self, record: Record, reason: str) -> None:
        """Stop using a record in this process. The file keeps it."""
        layer = record.key.plain_layer
        self._layers[layer] = {key: kept for key, kept in self._layers[layer].items() if kept != record}
        forget_plans()
        self.warn(f"has a config that is not used, since it {reason}: {record.config}")

    def warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"voxkern: the tuning file {self.path} {message}", stacklevel=2)


@dataclasses.dataclass(frozen=True)
class Findings:
    """What this process has found out about a GPU, beyond its tuning files."""

    torch_won: dict[Key, bool] = dataclasses.field(default_factory=dict)  # This has each trial's outcome.
    unusable: set[Hashable] = dataclasses.field(default_factory=set)  # These are failure keys.
    cannot_borrow: set[Key] = dataclasses.field(default_factory=set)  # A borrowed config failed.
    unbuildable: set[str] = dataclasses.field(default_factory=set)  # These are names of algorithms.
    reported: set[str] = dataclasses.field(default_factory=set)  # These causes have had a warning.


@functools.cache
def findings_for(gpu: Gpu) -> Findings:
    return Findings()


@functools.cache
def _table(path: Path, shipped: bool) -> Table:
    return Table(path, shipped=shipped)


@functools.cache
def user_table(gpu: Gpu) -> Table:
    return _table(store.user_folder() / store.file_name(gpu), False)


@functools.cache
def tables_for(gpu: Gpu) -> list[tuple[Table, bool]]:
    """Return the tables in the order of look-up, each with whether it was measured on this GPU."""
    own = _table(store.SHIPPED_FOLDER / store.file_name(gpu), True)
    others = [
        _table(path, True) for path in store.files_in(store.SHIPPED_FOLDER, gpu.arch) if path != own.path
    ]
    others.sort(key=lambda table: abs(table.gpu.sm_count - gpu.sm_count) if table.gpu else 0)
    return [(user_table(gpu), True), (own, True), *((table, False) for table in others)]


def reload() -> None:
    """Read the files, and the name of their folder, again when they are next needed, and forget the rest."""
    for cached in _table, user_table, tables_for, findings_for:
        cached.cache_clear()
    forget_plans()
