"""Named axes: `layout` names the input's axes, and `spatial` orders those of the weight and the arguments.

An axis of `layout` that is neither C nor in `spatial` is a batch axis.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from voxkern._errors import ArgumentError

Names: TypeAlias = Sequence[str]  # a string of letters, or a tuple of words

_EXAMPLES = {1: "L", 2: "HW", 3: "DHW"}


class NamedAxes(NamedTuple):
    layout: Names | None  # None is the standard order: N if there is a batch, C, then `spatial`
    spatial: Names | None

    @property
    def ends_with_channels(self) -> bool:
        return self.layout is not None and self.layout[-1] == "C"

    @property
    def batch(self) -> list[str]:
        """The batch axes in layout order, which is the order most likely to merge without a copy."""
        others = ("C", *(self.spatial or ()))
        return [name for name in self.layout or () if name not in others]

    def label(self, index: int) -> str:
        """Return the name of a spatial axis for error messages."""
        return f"spatial axis {index if self.spatial is None else self.spatial[index]}"

    def in_order(self, name: str, value: Any, first: int = 0) -> Any:
        """Convert a per-axis dict to a tuple in the order of `spatial[first:]`. Other values pass through."""
        if not isinstance(value, Mapping):
            return value
        if self.spatial is None:
            raise ArgumentError(
                f"{name} is a dict, {value!r}, so its names need an order: "
                f"pass spatial={_compact(['T'] * first + [str(key) for key in value])!r}, "
                "or whichever order the weight has"
            )
        wanted = self.spatial[first:]
        if len(value) != len(wanted) or any(key not in value for key in wanted):
            raise ArgumentError(
                f"{name} must have an entry for each name of spatial={self.spatial!r}"
                f"{' after the first' * first} and no other, but got {value!r}"
            )
        return tuple(value[key] for key in wanted)

    def to_standard(self, shape: tuple[int, ...]) -> list[int]:
        """Return the permutation from `layout` to the standard order, for an input of this shape."""
        assert self.layout is not None
        if len(shape) != len(self.layout):
            raise ArgumentError(
                f"layout must have a name for each axis of the input, with N for its batch, "
                f"but layout={self.layout!r} has {len(self.layout)} and the input has shape {tuple(shape)}"
            )
        return [self.layout.index(name) for name in self._standard()]

    def to_layout(self) -> list[int]:
        """Return the permutation from the standard order back to `layout`."""
        standard = self._standard()
        return [standard.index(name) for name in self.layout or ()]

    def _standard(self) -> list[str]:
        return [*self.batch, "C", *(self.spatial or ())]


STANDARD_AXES = NamedAxes(None, None)


def named_axes(layout: Names | None, spatial: Names | None, rank: int | None) -> NamedAxes:
    """Validate `layout` and `spatial`. If `rank` is None, 1 to 3 spatial axes are accepted."""
    if layout is not None:
        layout = _checked_names("layout", layout)
        if "C" not in layout:
            raise ArgumentError(f"layout must name the channel axis C, but got {layout!r}")
        own = _compact([name for name in layout if name not in ("N", "C")])
        if len(own) < (rank or 1):
            raise _miscounted(f"layout={layout!r}", own, rank)
        if spatial is None and len(own) > 1:
            raise ArgumentError(
                f"layout={layout!r} needs spatial, which says what the weight's axes and the per-axis "
                f"arguments mean: pass the names of the axes that the op slides along, in that order, such "
                f"as spatial={own[-(rank or 3) :]!r}"
            )
        spatial = own if spatial is None else spatial
    if spatial is not None:
        spatial = _checked_names("spatial", spatial)
        if "N" in spatial or "C" in spatial:
            raise ArgumentError(
                f"spatial must leave out N, the batch, and C, the channels, but got {spatial!r}"
            )
        if layout is not None and any(name not in tuple(own) for name in spatial):
            raise ArgumentError(
                f"spatial must be among the names {own!r} of layout={layout!r}, as a string of letters or a "
                f"tuple of words, but got {spatial!r}"
            )
        if len(spatial) not in (_EXAMPLES if rank is None else (rank,)):
            raise _miscounted(f"spatial={spatial!r}", spatial, rank)
    return NamedAxes(layout, spatial)


def _compact(names: Names) -> Names:
    """Join single-letter names into a string, so that equal names compare equal and are stored alike."""
    return "".join(names) if all(len(name) == 1 and name.isalpha() for name in names) else tuple(names)


def _checked_names(name: str, value: Any) -> Names:
    if not isinstance(value, (str, tuple, list)) or not all(isinstance(word, str) for word in value):
        raise TypeError(f"{name} must be a string of letters or a tuple of words, but got {value!r}")
    if isinstance(value, str) and not value.isalpha():
        raise ArgumentError(f"{name} must be a letter for each axis and nothing else, but got {value!r}")
    seen = set()
    for word in value:
        if not (word and word.isprintable()):
            raise ArgumentError(f"each word of {name} must be printable and not empty, but got {value!r}")
        if word in seen:
            raise ArgumentError(f"{name} must give each axis a name of its own, but {value!r} repeats {word}")
        seen.add(word)
    return _compact(value)


def _miscounted(whose: str, names: Names, rank: int | None) -> ArgumentError:
    return ArgumentError(
        f"{whose} must name {rank or '1 to 3'} spatial axes, such as {_EXAMPLES[rank or 3]!r}, but names "
        f"{len(names)}, {names!r}: N is the batch, and C the channels"
    )
