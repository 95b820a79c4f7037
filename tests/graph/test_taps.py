"""Taps that meet the same repeated entry."""

import pytest
import torch
import torch.nn.functional as F

from tests.graph.harness import assert_like_eager, leaves, on_hidden_tensors
from voxkern.graph import calls


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize(
    ("factor", "padding", "dtype", "is_merged"),
    [
        (2, 1, torch.double, True),
        (3, 1, torch.double, False),
        (2, 0, torch.double, False),
        (2, 1, torch.half, False),
    ],
)
def test_they_merge_after_doubling_unless_the_sums_would_be_rounded(rank, factor, padding, dtype, is_merged):
    conv = getattr(F, f"conv{rank}d")

    def run(x, w, b):
        return conv(F.interpolate(x, scale_factor=factor, mode="nearest-exact"), w, b, padding=padding)

    operands = leaves((1, 2, *[2] * rank), (3, 2, *[3] * rank), (3,), dtype=dtype)
    tolerances = {"rtol": 0, "atol": 0.1} if dtype == torch.half else {}
    backend = assert_like_eager(on_hidden_tensors(run), *operands, **tolerances)
    layers = *backend.keywords(), *backend.keywords(calls.convolution_backward)
    assert [layer["settings"].transposed for layer in layers] == [is_merged] * 2
    assert "resampling" not in backend.names
