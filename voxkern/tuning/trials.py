"""Stores the benchmark results of `cudnn.benchmark` trials, so other processes and ranks can reuse them.

They are kept as tuning files, in a folder for each set of versions, and apart from the tuned configs.
"""

import functools
import re
from pathlib import Path

import torch

from voxkern.runtime.compile_cache import source_digest
from voxkern.runtime.config import Config
from voxkern.runtime.device import Gpu
from voxkern.tuning import store
from voxkern.tuning.records import Key, Record, triton_version


def path_for(gpu: Gpu) -> Path:
    versions = {
        "torch": torch.__version__,
        "triton": triton_version(),
        "cudnn": torch.backends.cudnn.version(),
        "voxkern": source_digest()[:12],
    }
    folder = "_".join(f"{name}-{version}" for name, version in versions.items())
    return store.user_folder() / "trials" / re.sub(r"[^\w.+-]", "-", folder) / store.file_name(gpu)


def all_files() -> list[Path]:
    return sorted(path for folder in store.user_folder().glob("trials/*") for path in store.files_in(folder))


def find(key: Key, config: Config, gpu: Gpu) -> Record | None:
    """Return this pass's stored trial, unless that timed other tiles, as it may have before tuning."""
    try:
        status = (path := path_for(gpu)).stat()
        record = _read(path, (status.st_ino, status.st_mtime_ns, status.st_size)).get(key)
    except (OSError, store.StoreError):  # A new trial will replace it.
        return None
    is_same = record and type(record.config) is type(config) and record.config.tiles() == config.tiles()
    return record if is_same else None


def save(record: Record, gpu: Gpu) -> None:
    store.save(path_for(gpu), gpu, [record])


@functools.lru_cache(maxsize=8)
def _read(path: Path, state: tuple[int, ...]) -> dict[Key, Record]:
    """Read the file again whenever its `state` changes, since another rank may have added to it."""
    return {record.key: record for record in store.read_existing(path).records()[0]}
