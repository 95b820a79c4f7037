"""The base of every kernel's tunable choices."""

import dataclasses
from typing import Any, ClassVar, Self

_UNROLLED = ("num_stages", "lines", "slices", "step_frames")  # Code or shared memory grows with each.
_PROGRAM_COUNTS = ("splits", "programs")


@dataclasses.dataclass(frozen=True)
class Config:
    """A kernel's config of bools and positive ints. `block_*` and `num_warps` are powers of two."""

    min_block: ClassVar[int] = 16  # `tl.dot` takes no smaller dimension.

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Parse a stored config. Users edit these files, so one that cannot launch raises ValueError."""
        types = {field.name: field.type for field in dataclasses.fields(cls)}
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        # A field with a default is newer than some files.
        stored = {
            name: value for name, value in defaults.items() if value is not dataclasses.MISSING
        } | stored
        if stored.keys() != types.keys():
            raise ValueError(f"its config must have the fields {list(types)}, but has {list(stored)}")
        for name, value in stored.items():
            valid = type(value) is types[name] and (isinstance(value, bool) or 0 < value < 2**31)
            if valid and (name.startswith("block_") or name == "num_warps"):
                valid = value.bit_count() == 1 and (
                    value <= 16 if name == "num_warps" else cls.min_block <= value <= 512
                )
            if not valid or (name in _UNROLLED and value > 16):
                raise ValueError(f"{name} cannot be {value!r}")
        return cls(**stored)

    def tiles(self) -> dict[str, int]:
        """Return the fields that shape one program: all but those that divide the work among programs."""
        return {name: value for name, value in vars(self).items() if name not in ("frames", *_PROGRAM_COUNTS)}

    def for_sm_count(self, sm_count: int, measured_sm_count: int) -> Self:
        """Scale the program counts, so that each SM gets as many as it did on the measured GPU."""
        counts = {name: value for name, value in vars(self).items() if name in _PROGRAM_COUNTS}
        return dataclasses.replace(
            self, **{name: max(count * sm_count // measured_sm_count, 1) for name, count in counts.items()}
        )
