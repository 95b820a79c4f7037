"""Templates from data: a bounded sample of its patches, clustered by scikit-learn."""

import importlib.util
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from voxkern._errors import ArgumentError
from voxkern.geometry import arguments
from voxkern.geometry.simnets import similarity_geometry
from voxkern.ops.simnets import checked_input

# Of the data's variance. Without a floor, a component on a constant background gets an enormous weight.
_VARIANCE_FLOOR = 1e-3
_PIECE_ELEMENTS = 2**22


def fitter(method: str) -> Callable[[Tensor, int], tuple[Tensor, Tensor | None]]:
    """From (patches, C, h, w) and a count, to the means and, if the method has them, the variances."""
    if not isinstance(method, str) or method not in ("kmeans", "gmm"):
        raise ArgumentError(f"method must be 'kmeans' or 'gmm', but got {method!r}")
    if importlib.util.find_spec("sklearn") is None:
        raise ImportError("initialize_from_data needs scikit-learn, which the extra voxkern[init] installs")
    return _kmeans if method == "kmeans" else _gaussian_mixture


def sample_patches(
    data: Tensor | Iterable[Any], blocks: Sequence[int], strides: Sequence[int], least: int, most: int
) -> Tensor:
    """Uniformly over all the batches: each patch draws a key, and those with the largest are kept."""
    if arguments.positive_integer("max_patches", most) < least:
        raise ArgumentError(f"max_patches must be at least num_instances, {least}, but got {most}")
    kept, keys = torch.empty(0, dtype=torch.float64), torch.empty(0, dtype=torch.float64)
    for patches in _finite_patches(data, blocks, strides):
        if len(kept) and patches.shape[1] != kept.shape[1]:
            raise ArgumentError(
                f"every batch must have {kept.shape[1]} channels, but one has {patches.shape[1]}"
            )
        new_keys = torch.rand(len(patches), dtype=torch.float64)
        has_a_chance = new_keys > (keys.min() if len(keys) == most else -1)
        kept = torch.cat([kept, patches[has_a_chance.to(patches.device)].cpu().double()])
        keys = torch.cat([keys, new_keys[has_a_chance]])
        if len(keys) > most:
            keys, chosen = keys.topk(most, sorted=False)
            kept = kept[chosen]
    if len(kept) < least:
        raise ArgumentError(
            f"data must hold a finite patch for each of {least} instances, but holds {len(kept)}"
        )
    return kept


def _finite_patches(
    data: Tensor | Iterable[Any], blocks: Sequence[int], strides: Sequence[int]
) -> Iterator[Tensor]:
    if not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise TypeError(f"data must be a Tensor or batches of them, but got {type(data).__name__}")
    for batch in [data] if isinstance(data, Tensor) else data:
        images = checked_input(batch[0] if isinstance(batch, tuple | list) and batch else batch, "data")
        geometry = similarity_geometry(images.shape, (1, images.shape[1], *blocks), strides, 0)
        sample_elements = geometry.positions[1] * geometry.positions[2] * geometry.taps
        for piece in images.split(max(_PIECE_ELEMENTS // sample_elements, 1)):
            windows = piece.unfold(2, blocks[0], strides[0]).unfold(3, blocks[1], strides[1])
            patches = windows.movedim(1, 3).flatten(0, 2)
            yield patches[patches.isfinite().flatten(1).all(1)]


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
    means, variances = (torch.from_numpy(found) for found in (mixture.means_, mixture.covariances_))
    return means.unflatten(1, patches.shape[1:]), variances.unflatten(1, patches.shape[1:])
