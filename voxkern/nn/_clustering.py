"""Initialisation of templates from data: scikit-learn clusters a bounded sample of its patches."""

import importlib.util
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from voxkern._errors import ArgumentError
from voxkern.geometry import arguments
from voxkern.geometry.simnets import similarity_geometry
from voxkern.ops.simnets import checked_input

# A fraction of the data's variance. Without a floor, a component on a constant background gets a huge weight.
_VARIANCE_FLOOR = 1e-3
_PIECE_ELEMENTS = 2**22

_WindowFor: TypeAlias = Callable[[Tensor], tuple[Sequence[int], Sequence[int]]]  # batch -> blocks, strides


def fitter(method: str) -> Callable[[Tensor, int], tuple[Tensor, Tensor | None]]:
    """Return a function that fits `count` means, and for "gmm" variances, to (patches, C, *blocks)."""
    if not isinstance(method, str) or method not in ("kmeans", "gmm"):
        raise ArgumentError(f"method must be 'kmeans' or 'gmm', but got {method!r}")
    if importlib.util.find_spec("sklearn") is None:
        raise ImportError("initialize_from_data needs scikit-learn, which the extra voxkern[init] installs")
    return _kmeans if method == "kmeans" else _gaussian_mixture


def sample_patches(data: Tensor | Iterable[Any], window_for: _WindowFor, minimum: int, limit: int) -> Tensor:
    """Sample uniformly over all batches: each patch draws a random key, and the largest keys are kept."""
    if arguments.positive_integer("max_patches", limit) < minimum:
        raise ArgumentError(f"max_patches must be at least num_instances, {minimum}, but got {limit}")
    kept, keys = torch.empty(0, dtype=torch.float64), torch.empty(0, dtype=torch.float64)
    for patches in _finite_patches(data, window_for):
        if len(kept) and patches.dim() != kept.dim():
            raise ArgumentError("data must hold images or volumes, but holds both")
        if len(kept) and patches.shape[1] != kept.shape[1]:
            raise ArgumentError(
                f"every batch must have {kept.shape[1]} channels, but one has {patches.shape[1]}"
            )
        new_keys = torch.rand(len(patches), dtype=torch.float64)
        has_a_chance = new_keys > (keys.min() if len(keys) == limit else -1)
        kept = torch.cat([kept, patches[has_a_chance.to(patches.device)].cpu().double()])
        keys = torch.cat([keys, new_keys[has_a_chance]])
        if len(keys) > limit:
            keys, chosen = keys.topk(limit, sorted=False)
            kept = kept[chosen]
    if len(kept) < minimum:
        raise ArgumentError(
            f"data must hold a finite patch for each of {minimum} instances, but holds {len(kept)}"
        )
    return kept


def _finite_patches(data: Tensor | Iterable[Any], window_for: _WindowFor) -> Iterator[Tensor]:
    if not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise TypeError(f"data must be a Tensor or batches of them, but got {type(data).__name__}")
    for batch in [data] if isinstance(data, Tensor) else data:
        images = checked_input(batch[0] if isinstance(batch, tuple | list) and batch else batch, "data")
        blocks, strides = window_for(images)
        geometry = similarity_geometry(images.shape, (1, images.shape[1], *blocks), strides, 0)
        for dim, (block, stride) in enumerate(zip(blocks, strides, strict=True), start=2):
            images = images.unfold(dim, block, stride)
        for piece in _pieces(images.movedim(1, 1 + len(blocks)), len(blocks), geometry.taps):
            patches = piece.flatten(0, -2 - len(blocks))
            yield patches[patches.isfinite().flatten(1).all(1)]


def _pieces(windows: Tensor, rank: int, taps: int) -> Iterator[Tensor]:
    """Split the windows into bounded pieces of a few images, or of a few planes of a volume."""
    for planes in [windows] if rank == 2 else windows:
        yield from planes.split(max(_PIECE_ELEMENTS // (planes.shape[1] * planes.shape[2] * taps), 1))


def _seed() -> int:
    return int(torch.randint(2**31, ()))


def _kmeans(patches: Tensor, count: int) -> tuple[Tensor, None]:
    from sklearn.cluster import KMeans

    fitted = KMeans(count, random_state=_seed()).fit(patches.flatten(1).numpy())
    return torch.from_numpy(fitted.cluster_centers_).unflatten(1, patches.shape[1:]), None


def _gaussian_mixture(patches: Tensor, count: int) -> tuple[Tensor, Tensor]:
    from sklearn.mixture import GaussianMixture

    floor = _VARIANCE_FLOOR * (float(patches.var(0, correction=0).mean()) or 1.0)
    mixture = GaussianMixture(count, covariance_type="diag", reg_covar=floor, random_state=_seed())
    mixture.fit(patches.flatten(1).numpy())
    means, variances = (torch.from_numpy(array) for array in (mixture.means_, mixture.covariances_))
    return means.unflatten(1, patches.shape[1:]), variances.unflatten(1, patches.shape[1:])
