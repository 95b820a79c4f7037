"""Tuning records, the keys that they are stored under, and their JSON encoding."""

import dataclasses
import functools
import json
import math
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from voxkern.runtime.config import Config
from voxkern.tuning import fields
from voxkern.tuning.json_file import member

Json = dict[str, Any]

_MAX_DOUBLINGS = 3  # A call may use a record whose size differs by up to this many doublings.


class KeyShape(NamedTuple):
    """The schema of a pass's keys."""

    layer: fields.Fields
    rank: int = 3  # the number of sizes in a key's volume
    check_together: Callable[["Key"], None] | None = None  # Raises ValueError for fields that disagree.
    plain: Callable[[Json], Json] = dict  # strips a layer's fusions, so that records can be shared
    # Gives the config class of the algorithm with this name, or None if the pass has no such algorithm.
    config_type_of: Callable[["Key", str], type[Config] | None] = lambda key, algorithm: None

    def with_fields(self, **layer: fields.Allowed) -> "KeyShape":
        return self._replace(layer={**self.layer, **layer})

    def check(self, key: "Key") -> None:
        fields.check(dict(key.layer), self.layer)
        if len(key.volume) != self.rank:
            raise ValueError(f"volume must have {self.rank} sizes, but has {len(key.volume)}")
        if self.check_together:
            self.check_together(key)


class PassKind(NamedTuple):
    config_type: type[Config]  # for entries that name no algorithm
    revision: int
    keys: KeyShape


PASSES: dict[str, PassKind] = {}  # keyed by the pass's name in a tuning file


def register(family: str, revision: int, keys: KeyShape, **config_types: type[Config]) -> None:
    """Register these passes, so that their stored entries can be read."""
    PASSES.update({f"{family}.{name}": PassKind(kind, revision, keys) for name, kind in config_types.items()})


@functools.cache
def triton_version() -> str:
    """Return the imported Triton's version. On ROCm, the distribution has another name."""
    import triton

    return str(triton.__version__)


def bucket(size: int) -> int:
    """Round to the nearest power of two, on a log scale."""
    return 1 << round(math.log2(max(size, 1)))


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.").lower()


def layout_name(input_channels_last: bool, results_channels_last: bool) -> str:
    return "channels_last" if input_channels_last else "mixed" if results_channels_last else "contiguous"


@dataclasses.dataclass(frozen=True)
class Key:
    pass_name: str
    layer: tuple[tuple[str, Any], ...]  # channels, window, dtype, layout, precision and fusions
    batch: int  # The batch and the volume are rounded by `bucket`.
    volume: tuple[int, ...]
    size: tuple[int, ...] = dataclasses.field(compare=False, repr=False)  # the exact batch and volume

    @classmethod
    def of(cls, pass_name: str, layer: Json, batch: int, volume: Iterable[int]) -> "Key":
        pairs = ((name, tuple(value) if isinstance(value, list) else value) for name, value in layer.items())
        size = tuple(int(max(length, 1)) for length in (batch, *volume))
        return cls(pass_name, tuple(sorted(pairs)), bucket(size[0]), tuple(map(bucket, size[1:])), size)

    @property
    def plain_layer(self) -> Hashable:
        """The part of the key that passes share if they differ only in size and fusions."""
        kind, layer = PASSES.get(self.pass_name), dict(self.layer)
        return self.pass_name, frozenset((kind.keys.plain(layer) if kind else layer).items())

    def is_near(self, other: "Key") -> bool:
        """Return whether the sizes are close enough, in shape and in work, to share a measurement."""
        work, others = (key.batch * math.prod(key.volume) for key in (self, other))
        return max(self.distance(other)[0], abs(work.bit_length() - others.bit_length())) <= _MAX_DOUBLINGS

    def distance(self, other: "Key") -> tuple[int, int]:
        """Return the doublings between the volumes, which shape the tiles, and then between the batches."""
        volume = sum(
            abs(a.bit_length() - b.bit_length()) for a, b in zip(self.volume, other.volume, strict=False)
        )
        return volume, abs(self.batch.bit_length() - other.batch.bit_length())


@dataclasses.dataclass(frozen=True)
class Record:
    key: Key
    config: Config  # The fastest Triton config, even if torch is faster still.
    triton_us: float
    torch_us: float | None  # None if torch could not run it, or has no such op
    triton_version: str
    torch_version: str
    revision: int | None = None  # The measured kernels' revision, if it is not this release's.
    # The time of every candidate that gave a correct result. Tuning files do not store these.
    candidates_us: dict[Config, float] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    algorithm: str | None = None  # None if the pass has only one, or in a file from before algorithms

    @property
    def torch_is_faster(self) -> bool:
        return self.torch_us is not None and self.torch_us < self.triton_us

    @property
    def is_from_this_triton(self) -> bool:
        return self.triton_version.split(".")[:2] == triton_version().split(".")[:2]

    def to_json(self) -> Json:
        return {
            "pass": self.key.pass_name,
            "layer": dict(self.key.layer),
            "batch": self.key.size[0],
            "volume": list(self.key.size[1:]),
            **({"algorithm": self.algorithm} if self.algorithm else {}),
            "config": dataclasses.asdict(self.config),
            "triton_us": round(self.triton_us, 2),
            "torch_us": self.torch_us and round(self.torch_us, 2),
            "revision": self.revision or PASSES[self.key.pass_name].revision,
            "triton": self.triton_version,
            "torch": self.torch_version,
        }

    @classmethod
    def from_json(cls, entry: Any) -> "Record":
        """Parse an entry, or raise a ValueError that says why it cannot be used."""
        try:
            key, revision = key_of(entry), member(entry, "revision", float)
            kind = PASSES.get(key.pass_name)
            if kind is None or revision not in range(1, kind.revision + 1):
                raise ValueError(
                    f"it is for revision {revision!r:.20} of {key.pass_name!r:.60}, which this release lacks"
                )
            kind.keys.check(key)
            algorithm = member(entry, "algorithm", str) if "algorithm" in entry else None
            config_type = kind.config_type if algorithm is None else kind.keys.config_type_of(key, algorithm)
            if config_type is None:
                raise ValueError(f"this release has no algorithm {algorithm!r:.60} for {key.pass_name}")
            return cls(
                key,
                config_type.from_json(member(entry, "config", dict)),
                _microseconds(entry, "triton_us"),
                None if entry["torch_us"] is None else _microseconds(entry, "torch_us"),
                str(entry["triton"]),
                str(entry["torch"]),
                None if revision == kind.revision else int(revision),
                algorithm=algorithm,
            )
        except KeyError as error:
            raise ValueError(f"it has no {error}") from error


def key_of(entry: Any) -> Key:
    name, layer = member(entry, "pass", str), member(entry, "layer", dict)
    batch, volume = member(entry, "batch", float), member(entry, "volume", list)
    try:
        return Key.of(name, layer, batch, volume)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f"batch and volume must be sizes, but are {json.dumps([batch, volume]):.60}"
        ) from error


def _microseconds(entry: Json, name: str) -> float:
    if not 0 < (value := member(entry, name, float)) <= sys.float_info.max:
        raise ValueError(f"{name} cannot be {value!r}")
    return float(value)
