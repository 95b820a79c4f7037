"""Named axes: `layout` names the input's, and `spatial` orders the weight's and the arguments'."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from voxkern._errors import ArgumentError

_EXAMPLES = {1: "L", 2: "HW", 3: "DHW"}


class NamedAxes(NamedTuple):
    layout: str | None  # None is the standard order: N if there is a batch, C, then `spatial`
    spatial: str | None

    @property
    def ends_with_channels(self) -> bool:
        return self.layout is not None and self.layout[-1] == "C"

    def label(self, index: int) -> str:
        """What an error calls a spatial axis."""
        return f"spatial axis {index if self.spatial is None else self.spatial[index]}"

    def in_order(self, name: str, value: Any) -> Any:
        """A per-axis argument, with a dict by letter turned into a tuple."""
        if not isinstance(value, Mapping):
            return value
        if self.spatial is None:
            raise ArgumentError(
                f"{name} is a dict, {value!r}, so its letters need an order: "
                f"pass spatial={''.join(map(str, value))!r}, or whichever order the weight has"
            )
        if len(value) != len(self.spatial) or any(letter not in value for letter in self.spatial):
            raise ArgumentError(
                f"{name} must have an entry for each letter of spatial={self.spatial!r} and no other, "
                f"but got {value!r}"
            )
        return tuple(value[letter] for letter in self.spatial)

    def to_standard(self, shape: tuple[int, ...]) -> list[int]:
        """The permutation of an input of this shape."""
        assert self.layout is not None
        if len(shape) != len(self.layout):
            raise ArgumentError(
                f"layout must have a letter for each axis of the input, with N for its batch, "
                f"but layout={self.layout!r} has {len(self.layout)} and the input has shape {tuple(shape)}"
            )
        return [self.layout.index(letter) for letter in self._standard()]

    def to_layout(self) -> list[int]:
        """The permutation of a result."""
        assert self.layout is not None
        return [self._standard().index(letter) for letter in self.layout]

    def _standard(self) -> str:
        return f"{'NC' if 'N' in (self.layout or '') else 'C'}{self.spatial}"


STANDARD_AXES = NamedAxes(None, None)


def named_axes(layout: str | None, spatial: str | None, rank: int | None) -> NamedAxes:
    """Check the names. With no `rank`, any from 1 to 3 will do."""
    if layout is not None:
        _check_letters("layout", layout)
        if "C" not in layout:
            raise ArgumentError(f"layout must name the channel axis C, but got {layout!r}")
        own = layout.replace("N", "").replace("C", "")
        _check_count(f"layout={layout!r}", own, rank)
        if spatial is None and len(own) > 1:
            raise ArgumentError(
                f"layout={layout!r} needs spatial, which says what the weight's axes and the per-axis "
                f"arguments mean: pass the letters {own!r} in that order, such as spatial={own!r}"
            )
        spatial = own if spatial is None else spatial
    if spatial is not None:
        _check_letters("spatial", spatial)
        if "N" in spatial or "C" in spatial:
            raise ArgumentError(
                f"spatial must leave out N, the batch, and C, the channels, but got {spatial!r}"
            )
        if layout is not None and sorted(spatial) != sorted(own):
            raise ArgumentError(
                f"spatial must be the letters {own!r} of layout={layout!r}, in any order, but got {spatial!r}"
            )
        _check_count(f"spatial={spatial!r}", spatial, rank)
    return NamedAxes(layout, spatial)


def _check_letters(name: str, value: Any) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string with a letter for each axis, but got {value!r}")
    if not value.isalpha():
        raise ArgumentError(f"{name} must be a letter for each axis and nothing else, but got {value!r}")
    if len(set(value)) != len(value):
        repeated = next(letter for letter in value if value.count(letter) > 1)
        raise ArgumentError(
            f"{name} must give each axis a letter of its own, but {value!r} repeats {repeated}"
        )


def _check_count(whose: str, letters: str, rank: int | None) -> None:
    if len(letters) not in (_EXAMPLES if rank is None else (rank,)):
        raise ArgumentError(
            f"{whose} must name {rank or '1 to 3'} spatial axes, such as {_EXAMPLES[rank or 3]!r}, but names "
            f"{len(letters)}, {letters!r}: every letter is spatial but N, the batch, and C, the channels"
        )
