"""Runs a SimNets layer on a back end, in either form, and holds its results to the accuracy bound."""

import contextlib
import math
from unittest import mock

import pytest
import torch

from tests.harness import DEVICE, kernels, poisoned, torch_path
from voxkern.geometry import formula
from voxkern.portable.formats import accumulator_dtype
from voxkern.workloads.accuracy import patch_shares_of_bound
from voxkern.workloads.conv import all_passes
from voxkern.workloads.simnets import MexLayer, SimilarityLayer

both_back_ends = pytest.mark.parametrize("back_end", [kernels, torch_path])

# Each runs as matrix products, but for those that cannot.
MEX = MexLayer((2, 3, 3, 4), 5, (3, 2, 2), use_unshared_regions=False)
POOL = MexLayer((2, 3, 3, 4), 1, (2, 2, 2), (1, 1, 2), use_unshared_regions=False)
L2 = SimilarityLayer((2, 2, 4, 5), 5, (2, 2), (1, 1))
L1 = SimilarityLayer((2, 2, 4, 5), 3, (2, 2), (1, 2), (1, 0), "L1")
MARGINAL = SimilarityLayer((2, 2, 4, 5), 5, (2, 2), (2, 2), (1, 1), "L2", True, 0.01, True, math.nan)


def in_form(name):
    """Force "matrix" or "direct" on the layers that have both."""
    if name == "default":
        return contextlib.nullcontext()
    least = 1 if name == "matrix" else math.inf
    return mock.patch.multiple(formula, _MIN_MATRIX_INSTANCES=least, _MIN_MATRIX_TAPS=least)


def operands_of(layer, dtype=torch.float32, layout="contiguous", epsilon=None):
    """With `epsilon`, a tensor for it comes after the parameters."""
    operands = layer.random_operands(dtype, layout, torch.Generator(DEVICE).manual_seed(0))
    if epsilon is not None:
        wide = accumulator_dtype(dtype)
        operands.insert(-1, torch.tensor(epsilon, dtype=wide, device=DEVICE))
    return operands


def assert_accurate(layer, operands, results):
    shares = patch_shares_of_bound(layer, operands, results)
    assert max(shares.values()) <= 1, f"{layer} in {operands[0].dtype}: {shares}"


def check(layer, operands, back_end=kernels):
    with back_end(), poisoned():
        results = all_passes(layer.in_voxkern, operands)
    assert [result.dtype for result in results] == [
        operand.dtype for operand in (operands[-1], *operands[:-1])
    ]
    assert_accurate(layer, operands, results)
    return results
