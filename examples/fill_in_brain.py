"""Fit a mixture of Gaussians to patches of the demo's MRI with `similarity_mex`, and fill in masked voxels.

scikit-learn fits the same patches from the same start. Run it as `python -m examples.fill_in_brain`.
"""

import argparse
import math
import time
import tracemalloc
import warnings
from typing import Any, NamedTuple

import torch
from sklearn.mixture import GaussianMixture
from torch import Tensor

import voxkern
from examples.segment_brain import HELD_OUT, load_brain
from voxkern.runtime.memory import peak_bytes

SIDE = 3
VARIANCE_FLOOR = 1e-3


class Mixture(NamedTuple):
    means: Tensor  # (components, 1, SIDE, SIDE, SIDE)
    precisions: Tensor
    log_shares: Tensor  # (outputs, components)

    def log_density(self, volume: Tensor, **options: Any) -> Tensor:
        """(outputs, D', H', W'), of each patch."""
        gaussian = {"strides": 1, "normalization_term": True, "normalization_term_fudge": 0.0, **options}
        offsets, mix = (
            self.log_shares[None, :, :, None, None, None],
            {"softmax_mode": True, "use_unshared_regions": False},
        )
        return voxkern.similarity_mex(volume[None, None], *self[:2], offsets, similarity=gaussian, mex=mix)[0]


def patches_of(volume: Tensor) -> Tensor:
    return volume.unfold(0, SIDE, 1).unfold(1, SIDE, 1).unfold(2, SIDE, 1)


def improved(mixture: Mixture, volume: Tensor, is_used: Tensor) -> Mixture:
    """A step of EM. The log-likelihood's gradients are sums over the patches that hold its statistics."""
    means, precisions, _ = leaves = Mixture(*(one.detach().requires_grad_() for one in mixture))
    pull, spread, counts = torch.autograd.grad(leaves.log_density(volume)[0], leaves, is_used.float())
    with torch.no_grad():
        count = counts.view(-1, 1, 1, 1, 1) + 1e-6
        shift = pull / precisions / count
        variances = (1 / precisions - 2 * spread / count - shift.square()).clamp(min=0) + VARIANCE_FLOOR
        return Mixture(means + shift, 1 / variances, (count / count.sum()).log().view(1, -1))


def filled_in(mixture: Mixture, damaged: Tensor) -> Tensor:
    """Each voxel's expected value, given what is left of its patch. A second output weighs in the centres."""
    centres = mixture.means.flatten(1)[:, SIDE**3 // 2]
    lowest = centres.min() - 1
    both = torch.cat([mixture.log_shares, mixture.log_shares + (centres - lowest).log()])
    marginal = {"ignore_nan_input": True, "padding": SIDE // 2, "out_of_bounds_value": math.nan}
    plain, weighted = mixture._replace(log_shares=both).log_density(damaged, **marginal)
    return torch.exp(weighted - plain) + lowest


def report(title: str, held_out: float, seconds: float, peak: int) -> None:
    print(
        f"{title:13} held-out log-likelihood {held_out:6.2f} a patch, "
        f"{seconds:5.1f} s, peak {peak / 2**20:5.0f} MiB"
    )


def with_scikit_learn(start: Mixture, patches: Tensor, held_out: Tensor, steps: int) -> None:
    means, precisions = (one.flatten(1).numpy() for one in start[:2])
    options = {
        "means_init": means,
        "precisions_init": precisions,
        "weights_init": [1 / len(means)] * len(means),
    }
    model = GaussianMixture(
        len(means),
        covariance_type="diag",
        reg_covar=VARIANCE_FLOOR,
        max_iter=steps,
        tol=0,
        init_params="random_from_data",
        **options,
    )
    tracemalloc.start()  # NumPy reports to it
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):  # that it has not converged
        model.fit(patches.numpy())
    seconds, (_, peak) = time.perf_counter() - began, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    report("scikit-learn", model.score(held_out.numpy()), seconds, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--components", type=int, default=128, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=10, help="of EM (default: %(default)s)")
    arguments = parser.parse_args()
    if not (1 <= arguments.components <= 4096 and arguments.steps >= 1):
        parser.error("--components must be from 1 to 4096, and --steps at least 1")

    torch.manual_seed(0)
    t1, labels = load_brain()
    box = tuple(slice(int(places.min()), int(places.max()) + 1) for places in labels.nonzero().T[1:])
    slabs = slice(HELD_OUT.start - 24, HELD_OUT.start), HELD_OUT
    (volume, is_used), (slab, is_tested) = (
        (t1[one, *box], labels[one, *box][1:-1, 1:-1, 1:-1] > 0) for one in slabs
    )
    patches = patches_of(volume)[is_used].flatten(1)
    means = patches[torch.randperm(len(patches))[: arguments.components]].view(-1, 1, SIDE, SIDE, SIDE)
    start = mixture = Mixture(
        means, torch.ones_like(means), torch.full((1, len(means)), -math.log(len(means)))
    )
    print(
        f"{len(means)} diagonal Gaussians, on {len(patches):,} patches of {SIDE}x{SIDE}x{SIDE} voxels",
        flush=True,
    )

    peak, began = peak_bytes(lambda: improved(start, volume, is_used), volume.device), time.perf_counter()
    for _ in range(arguments.steps):
        mixture = improved(mixture, volume, is_used)
    seconds = time.perf_counter() - began
    report("voxkern", float(mixture.log_density(slab)[0][is_tested].mean()), seconds, peak)
    with_scikit_learn(start, patches, patches_of(slab)[is_tested].flatten(1), arguments.steps)

    is_masked = torch.rand_like(slab) < 0.5
    is_scored = is_masked & (labels[HELD_OUT, *box] > 0)
    error = (
        (filled_in(mixture, slab.masked_fill(is_masked, math.nan)) - slab)[is_scored].square().mean().sqrt()
    )
    print(
        f"With half the voxels masked, the RMS error is {error:.3f}; "
        f"their mean gives {slab[is_scored].std():.3f}"
    )


if __name__ == "__main__":
    main()
