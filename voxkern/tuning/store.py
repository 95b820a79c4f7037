"""Tuning files: one per GPU, in JSON, shipped with the package or kept in the user's cache folder."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from voxkern.runtime.device import Gpu
from voxkern.tuning import json_file
from voxkern.tuning.json_file import member
from voxkern.tuning.records import Json, Key, Record, key_of

FORMAT = 1
SHIPPED_FOLDER = Path(__file__).parents[1] / "autotune_configs"
_LOCK_TIMEOUT_S = 60
_MAX_BYTES = 16 << 20


class StoreError(Exception):
    """A file that cannot be read or written. The message goes after the file's name."""


class DamagedFileError(StoreError):
    pass


class TuningFile(NamedTuple):
    gpu: Gpu
    entries: list[Any]  # as stored, so that a rewrite keeps the ones that this release cannot use

    def records(self) -> tuple[list[Record], list[str]]:
        """Return the usable entries as records, and the reason why each other entry is unusable."""
        records: dict[Key, tuple[int, Record]] = {}
        reasons = []
        for number, entry in enumerate(self.entries, start=1):
            try:
                record = Record.from_json(entry)
            except ValueError as error:
                reasons.append(f"entry {number}: {error!s:.300}")
                continue
            if record.key in records:
                reasons.append(f"entry {records[record.key][0]}: entry {number} has the same key")
            records[record.key] = number, record
        return [record for _, record in records.values()], reasons

    def to_text(self) -> str:
        """Serialise one entry per line, in a fixed order, so that changes are easy to review."""
        entries = ",\n".join(sorted(f"  {json.dumps(entry)}" for entry in self.entries))
        gpu = json.dumps(dataclasses.asdict(self.gpu))
        return f'{{\n "format": {FORMAT},\n "gpu": {gpu},\n "entries": [\n{entries}\n ]\n}}\n'


def user_folder() -> Path:
    if chosen := os.environ.get("VOXKERN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    if sys.platform == "win32":
        caches = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        caches = "~/Library/Caches"
    else:
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(caches), "voxkern")


def file_name(gpu: Gpu) -> str:
    # Cards that share a marketing name can differ in architecture and size.
    return f"{re.sub(r'[^a-z0-9]+', '-', gpu.name.lower()).strip('-')}.{gpu.arch}.{gpu.sm_count}sm.json"


def files_in(folder: Path, arch: str = "*") -> list[Path]:
    """Return the folder's tuning files, ignoring any other files in it."""
    return sorted(folder.glob(f"*.{arch}.*sm.json"))


def read(path: Path) -> TuningFile | None:
    """Return the parsed file, or None if it does not exist."""
    try:
        stored = json_file.read(_real(path), _MAX_BYTES)
        if (found := member(stored, "format", float)) > FORMAT:
            raise StoreError(
                f"has format {found!s:.20}, from a newer voxkern than this one, which reads {FORMAT}"
            )
        if found != FORMAT:
            raise ValueError(f"format must be {FORMAT}, but is {found}")
        described = member(stored, "gpu", dict)
        gpu = Gpu(
            member(described, "name", str),
            member(described, "arch", str),
            int(member(described, "sm_count", float)),
            int(member(described, "shared_memory", float)),
        )
        return TuningFile(gpu, member(stored, "entries", list))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise StoreError(f"cannot be read ({error.strerror})") from error
    except (ValueError, OverflowError) as error:
        raise DamagedFileError(f"is damaged ({error!s:.300})") from error


def read_existing(path: Path) -> TuningFile:
    stored = read(path)
    if stored is None:
        raise StoreError("is a link to a file that does not exist" if path.is_symlink() else "does not exist")
    return stored


def check_writable(path: Path) -> None:
    """Raise now what `save` would raise after the work is done."""
    with _locked(path), contextlib.suppress(DamagedFileError):
        read(path)


def save(path: Path, gpu: Gpu, records: Sequence[Record]) -> Path | None:
    """Add or replace entries. Neither concurrent writers nor a kill at any point can lose data.

    If the file was damaged, return the path that it was moved to, which the caller must tell the user.
    """
    new = {record.key: record.to_json() for record in records}
    with _locked(path) as real:
        try:
            existing, is_damaged = read(real), False
        except DamagedFileError:
            existing, is_damaged = None, True
        kept = [entry for entry in existing.entries if not _is_replaced(entry, new)] if existing else []
        text = TuningFile(gpu, [*kept, *new.values()]).to_text()
        if len(text) > _MAX_BYTES:
            raise StoreError(f"would grow beyond {_MAX_BYTES >> 20} MiB")
        draft = real.with_suffix(".tmp")
        draft.unlink(missing_ok=True)  # A draft left by a killed writer may be read-only.
        with draft.open("xb") as file:
            if real.exists():
                shutil.copymode(real, draft)
            file.write(text.encode("ascii"))
            file.flush()
            os.fsync(file.fileno())
        aside = _set_aside(real) if is_damaged else None
        draft.replace(real)
    return aside


def set_aside_message(path: Path, aside: Path) -> str:
    return f"the tuning file {path} was damaged, so it starts afresh. The old one is now {aside}"


def delete(path: Path) -> None:
    """Delete a tuning file. A link's target is kept, since it may belong to a project."""
    with _writing(), contextlib.nullcontext() if path.is_symlink() else _locked(path):
        path.unlink(missing_ok=True)


def remove_lock(path: Path) -> None:
    """Delete the lock file that a save left, as some versions of filelock do themselves.

    Holding the lock meanwhile means that a waiter which then acquires the deleted file notices, and retries.
    """
    if (lock := _real(path).with_suffix(".lock")).exists():
        with _locked(path), contextlib.suppress(OSError):  # Windows deletes no file that is open
            lock.unlink()


def _real(path: Path) -> Path:
    """Resolve any links, and refuse special files: a save must not replace a device such as /dev/null."""
    if path.exists() and not path.is_file():
        raise StoreError("is not a regular file")
    return Path(os.path.realpath(path))


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[Path]:
    """Lock the file and yield its real path. The lock lies beside that, so all links to it share one lock."""
    import filelock  # Slow to import, and only writers need it.

    with _writing():
        real = _real(path)
        real.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(real.with_suffix(".lock"), timeout=_LOCK_TIMEOUT_S):
            yield real


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except (OSError, NotImplementedError) as error:  # the latter means a file system without locks
        raise StoreError(f"cannot be written ({error})") from error


def _is_replaced(entry: Any, new: dict[Key, Json]) -> bool:
    """Return whether `new` replaces the entry. Later revisions stay, for a newer voxkern in this folder."""
    try:
        return bool(entry["revision"] <= new[key_of(entry)]["revision"])
    except (KeyError, TypeError, ValueError):
        return False


def _set_aside(path: Path) -> Path:
    """Rename a damaged file so that it can be repaired, since the fault may be one stray comma."""
    number = 1
    while (aside := path.with_suffix(f".damaged-{number}")).exists():
        number += 1
    return path.replace(aside)
